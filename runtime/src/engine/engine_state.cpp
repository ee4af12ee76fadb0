#include "engine/engine_state.h"

#include <string>
#include <utility>
#include <vector>

#include "device/device.h"
#include "engine/hooks.h"

namespace tandem::detail {
namespace {

// Tells the operations of a world's later engines from those of its first, in the journal.
std::string next_label_suffix(WorldState& world) {
  const int number = ++world.shared<WorldEngines>().made;
  return number > 1 ? concat(" (engine ", number, ")") : "";
}

// A line for each option, for the ranks to compare.
std::vector<std::string> describe_options(const EngineOptions& options, const Sharding& sharding) {
  return {concat("compute_dtype ", options.compute_dtype),
          concat("max_grad_norm ", options.max_grad_norm),
          concat("max_skipped_steps ", options.max_skipped_steps),
          concat("initial_loss_scale ", options.initial_loss_scale),
          concat("loss_scale_interval ", options.loss_scale_interval),
          concat("weight_buffers ", options.weight_buffers),
          concat("shard_size ", sharding.group.size),
          concat("reduce_dtype ", options.reduce_dtype),
          concat("overlap ", options.overlap),
          concat("memory_budget ", options.memory_budget),
          concat("register_buffers ", options.register_buffers),
          concat("share_buffers ", options.share_buffers),
          concat("deterministic ", options.deterministic)};
}

}  // namespace

EngineState::EngineState(std::shared_ptr<WorldState> world, const EngineOptions& options)
    : world_(std::move(world)),
      options_(options),
      sharding_(world_->rank(), world_->size(), options.shard_size),
      budget_(*world_, options.memory_budget),
      model_({sharding_, tensor_device(*world_), world_->device_kind()}, options.compute_dtype,
             next_label_suffix(*world_)),
      passes_(std::make_shared<PassDriver>(*world_, model_, budget_)),
      updater_(*passes_, options) {
  if (!options.deterministic) return;
  deterministic_mode_.emplace();
  if (world_->device_kind() == DeviceKind::kCuda && world_->size() > 1 && world_->rank() == 0)
    warn_if_nccl_is_nondeterministic();
}

UnitHandle EngineState::add_unit(torch::nn::Module& module,
                                 std::shared_ptr<torch::nn::Module> moved_from,
                                 const UnitOptions& options) {
  auto unit = model_.add_unit(module, std::move(moved_from), options);
  install_hooks(unit, passes_);
  return {std::move(unit), passes_};
}

void EngineState::attach(torch::nn::Module& model) {
  passes_->check_building("attach");
  passes_->guarded([&] {
    model_.attach(model);
    install_hooks(model_.units().back(), passes_);  // the root
    auto description = describe_options(options_, sharding_);
    for (auto& line : model_.describe()) description.push_back(std::move(line));
    world_->host().require_same("attach", description);
    passes_->start(sharding_, options_);
  });
}

}  // namespace tandem::detail
