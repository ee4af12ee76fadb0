#include "tandem/engine.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "engine/edit.h"
#include "engine/engine_state.h"
#include "engine/module_tree.h"
#include "engine/options.h"
#include "engine/random_state.h"
#include "engine/slice.h"
#include "kernels/choice.h"

namespace tandem {
namespace {

void check_scalar(const char* what, const at::Tensor& tensor, at::Device device) {
  if (!tensor.defined()) throw Error("[backward] the ", what, " is undefined");
  if (tensor.numel() != 1 || tensor.is_complex()) {
    throw Error("[backward] the ", what, " has shape ", tensor.sizes(),
                "; sum it to one real number");
  }
  if (tensor.device() != device && !tensor.is_cpu()) {
    throw Error("[backward] the ", what, " is on ", tensor.device(), ", not on ", device);
  }
}

std::int64_t bytes_of(const at::Tensor& tensor) {
  return tensor.defined() ? static_cast<std::int64_t>(tensor.nbytes()) : 0;
}

}  // namespace

Engine::Engine(World& world, const EngineOptions& options) {
  world.state()->backend().enter_thread();
  detail::check_engine_options(options, *world.state());
  at::set_num_threads(world.threads());
  detail::kernels::agree(*world.state(), options.compute_dtype, options.state_dtype);
  detail::kernels::free_slice_tables();  // those that the kernels' checks made
  state_ = std::make_unique<detail::EngineState>(world.state(), options);
  detail::RandomState::share(*world.state());
}

Engine::~Engine() { detail::kernels::free_slice_tables(); }

void Engine::check_shardable(const torch::nn::Module* module, const std::type_info& type) const {
  state_->passes().check_building("shard");
  if (module == nullptr) throw Error("[shard] the module is null");
  // This also fixes the name, which would otherwise become that of the subclass.
  const auto& name = module->name();
  detail::walk_modules(*module, [&](const detail::ModuleVisit& visit) {
    if (!visit.is_unit) return;
    throw Error("[shard] this ", name,
                " is or contains a unit, but units do not nest; shard either "
                "the whole or its parts");
  });
  if (typeid(*module) != type) {
    throw Error("[shard] this ", name,
                " is held as a base class, which would cut off the rest; "
                "pass it as its own type");
  }
  // These throw before the module is moved from.
  detail::unowned_parameters(*module, compute_dtype());
  detail::check_expert_counts("shard", *module, state_->model().sharding());
}

detail::UnitHandle Engine::add_unit(torch::nn::Module& module,
                                    std::shared_ptr<torch::nn::Module> moved_from,
                                    const UnitOptions& options) {
  if (!state_->is_sharding_enabled()) return {};
  return state_->add_unit(module, std::move(moved_from), options);
}

void Engine::attach(torch::nn::Module& model) {
  if (state_->is_sharding_enabled()) state_->attach(model);
}

void Engine::backward(const at::Tensor& loss, double weight) {
  if (!std::isfinite(weight) || weight < 0) {
    throw Error("[backward] the weight is ", weight, "; use a finite number, 0 or more");
  }
  backward(loss, at::scalar_tensor(weight, at::kDouble));
}

void Engine::backward(const at::Tensor& loss, const at::Tensor& weight) {
  check_scalar("loss", loss, device());
  check_scalar("weight", weight, device());
  if (!loss.requires_grad()) {
    throw Error(
        "[backward] the loss does not require a gradient: it was detached or computed "
        "under NoGradGuard, or all parameters are frozen");
  }
  state_->updater().backward(loss, weight);
}

void Engine::finish_gradients() { state_->updater().finish_gradients(); }

StepStats Engine::step(const std::vector<torch::optim::Optimizer*>& optimizers) {
  return state_->updater().step(optimizers);
}

void Engine::edit(torch::nn::Module& module, const std::function<void()>& function) {
  if (!state_->is_sharding_enabled()) return;
  state_->passes().check_idle("edit");
  detail::edit_units(state_->passes(), detail::units_under(module, state_->model()), function);
}

void Engine::edit(torch::nn::Module& module,
                  const std::function<void(const std::string&, at::Tensor&)>& function) {
  if (!state_->is_sharding_enabled()) return;
  state_->passes().check_idle("edit");
  const auto wanted = module.parameters();
  for (auto* unit : detail::units_under(module, state_->model())) {
    detail::edit_units(state_->passes(), {unit}, [&] {
      for (const auto* each : unit->all_parameters()) {
        const auto& parameter = *each;
        const auto is_this = [&](const at::Tensor& tensor) {
          return tensor.is_same(parameter.tensor);
        };
        if (std::ranges::none_of(wanted, is_this)) continue;
        at::Tensor tensor = parameter.tensor;
        function(parameter.name(), tensor);
        if (!is_this(tensor)) parameter.tensor.set_data(tensor.detach());  // it was assigned to
      }
    });
  }
}

void Engine::edit_slices(const std::function<void()>& function) {
  if (state_->is_sharding_enabled()) detail::edit_slices(state_->passes(), function);
}

bool Engine::is_attached() const { return state_->passes().is_attached(); }

std::vector<at::Tensor> Engine::parameters() const {
  std::vector<at::Tensor> slices;
  for (auto& parameter : named_parameters()) slices.push_back(std::move(parameter.slice));
  return slices;
}

std::vector<NamedParameter> Engine::named_parameters() const {
  if (!is_attached()) throw Error("[parameters] call engine.attach(model) first");
  // The program may go on to sort the slices into groups by their dimensions.
  if (state_->passes().is_between_calls()) detail::record_shape_queries(true);
  std::vector<NamedParameter> named;
  for (const auto* parameter : state_->model().parameters()) {
    named.push_back({.name = parameter->name(),
                     .shape = parameter->shape,
                     .begin = parameter->slot.begin,
                     .end = parameter->slot.end,
                     .slice = parameter->slice});
  }
  return named;
}

std::vector<FrozenParameter> Engine::frozen_parameters() const {
  if (!is_attached()) throw Error("[frozen_parameters] call engine.attach(model) first");
  std::vector<FrozenParameter> frozen;
  for (const auto* parameter : state_->model().frozen_parameters())
    frozen.push_back({parameter->name(), parameter->shape});
  return frozen;
}

const EngineOptions& Engine::options() const { return state_->options(); }

at::ScalarType Engine::compute_dtype() const { return state_->options().compute_dtype; }

at::Device Engine::device() const { return state_->model().device(); }

std::string Engine::kernels() const { return detail::kernels::describe(device(), compute_dtype()); }

Fp8Layers Engine::fp8_layers() const { return state_->model().fp8_layers(); }

EngineMemory Engine::memory() const {
  if (!is_attached()) throw Error("[memory] call engine.attach(model) first");
  EngineMemory memory;
  std::int64_t largest = 0;
  for (auto* unit : state_->model().scheduled_units()) {
    (unit->is_offloaded() ? memory.offloaded_shards : memory.shards) += bytes_of(unit->shard());
    memory.compute_shards += unit->compute_shard().nbytes();
    memory.gradients += bytes_of(unit->gradients().grad_shard());
    const auto& frozen = unit->frozen();
    const auto cast_bytes = frozen.layout().fp8_part();
    memory.frozen += bytes_of(frozen.shard()) - cast_bytes + bytes_of(frozen.fp8_source());
    memory.compute_shards += cast_bytes;
    const auto length = unit->buffered_length();
    if (unit == &state_->model().root() || length <= largest) continue;
    largest = length;
    memory.largest_unit = unit->name();
  }
  memory.offload_buffers = state_->passes().executor().offload_buffer_bytes();
  memory.root_buffers = state_->passes().executor().buffer_bytes(true);
  memory.buffers = state_->passes().executor().buffer_bytes(false);
  for (const auto& unit : state_->model().units()) {
    if (unit->options().recompute || state_->passes().budget().has_chosen(*unit))
      memory.recomputed.push_back(unit->name());
  }
  return memory;
}

}  // namespace tandem
