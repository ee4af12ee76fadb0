#include "engine/engine_state.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "device/device.h"
#include "device/host_memory.h"
#include "engine/hooks.h"
#include "engine/options.h"

namespace tandem::detail {
namespace {

// Tells the operations of a world's later engines from those of its first, in the journal.
std::string next_label_suffix(WorldState& world) {
  const int number = ++world.shared<WorldEngines>().made;
  return number > 1 ? concat(" (engine ", number, ")") : "";
}

ShardSpec spec_of(WorldState& world, const EngineOptions& options, const Sharding& sharding,
                  std::function<std::uint64_t()> step_key) {
  return {.sharding = sharding,
          .device = tensor_device(world),
          .device_kind = world.device_kind(),
          .compute_dtype = options.compute_dtype,
          .state_dtype = options.state_dtype,
          .host = options.offload == Offload::kNone ? nullptr : &HostMemory::of(world),
          .fp8 = options.fp8,
          .fp8_min_width = options.fp8_min_width,
          .step_key = std::move(step_key)};
}

}  // namespace

EngineState::EngineState(std::shared_ptr<WorldState> world, const EngineOptions& options)
    : world_(std::move(world)),
      options_(options),
      sharding_(world_->rank(), world_->size(), options.shard_size, options.expert_size),
      budget_(*world_, options.memory_budget),
      model_(spec_of(*world_, options, sharding_, [this] { return updater_.step_key(); }),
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
    if (options_.expert_size > 1) form_expert_groups();
    passes_->start(sharding_, options_);
  });
}

void EngineState::form_expert_groups() {
  if (std::ranges::none_of(model_.all_parameters(), &Parameter::experts)) {
    throw Error("[attach] expert_size is ", options_.expert_size,
                ", but the model has no experts; use 1, or mark their weights with "
                "tandem::mark_experts");
  }
  model_.set_expert_group(ProcessGroup(world_, options_.expert_size, 1));
  world_->create_group(sharding_.same_experts);
}

}  // namespace tandem::detail
