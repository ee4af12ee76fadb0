#include "engine/state_dict.h"

#include <unordered_map>

#include "engine/engine_state.h"
#include "engine/hooks.h"

namespace tandem::detail {
namespace {

NamedSlice named_slice(const Unit& unit, Parameter& parameter) {
  return {.names = parameter.names,
          .shape = parameter.shape,
          .begin = parameter.slot.begin,
          .values = parameter.slice,
          .requires_grad = parameter.tensor.requires_grad(),
          .is_first_replica = unit.sharding().is_first_replica,
          .origin = parameter.frozen ? &parameter.origin : nullptr};
}

std::vector<NamedSlice> named_slices(const Model& model,
                                     const std::vector<Parameter*>& parameters) {
  std::unordered_map<const Parameter*, const Unit*> owners;
  for (const auto& unit : model.units()) {
    for (const auto* parameter : unit->all_parameters()) owners[parameter] = unit.get();
  }
  std::vector<NamedSlice> all;
  all.reserve(parameters.size());
  for (auto* parameter : parameters) all.push_back(named_slice(*owners.at(parameter), *parameter));
  return all;
}

}  // namespace

WorldState& StateDict::world() const { return engine_->world(); }

const EngineOptions& StateDict::options() const { return engine_->options(); }

at::Device StateDict::device() const { return engine_->model().device(); }

bool StateDict::is_sharded() const { return engine_->is_sharding_enabled(); }

void StateDict::check_idle(const char* call) const { engine_->passes().check_idle(call); }

std::vector<NamedSlice> StateDict::slices() const {
  return named_slices(engine_->model(), engine_->model().parameters());
}

std::vector<NamedSlice> StateDict::frozen_slices() const {
  return named_slices(engine_->model(), engine_->model().frozen_parameters());
}

std::vector<NamedSlice> StateDict::all_slices() const {
  return named_slices(engine_->model(), engine_->model().all_parameters());
}

const std::vector<NamedAdapter>& StateDict::adapters() const { return engine_->model().adapters(); }

std::optional<NamedSlice> StateDict::find(const at::Tensor& values) const {
  for (const auto& unit : engine_->model().units()) {
    for (auto& parameter : unit->parameters()) {
      if (parameter.slice.is_same(values)) return named_slice(*unit, parameter);
    }
  }
  return std::nullopt;
}

const std::vector<NamedTensor>& StateDict::buffers() const { return engine_->model().unsharded(); }

UpdateState& StateDict::update_state() const { return engine_->updater().totals().state(); }

void StateDict::check_between_steps(const char* call) const {
  check_idle(call);
  if (engine_->passes().has_gradients()) {
    throw Error("[", call,
                "] called between backward and step, with gradients that no checkpoint "
                "holds; call it after engine.step");
  }
  engine_->model().check_unmodified();
  engine_->passes().check_untracked_writes(call);
  engine_->updater().check_all_steps();
}

void StateDict::read(const char* call, const std::function<void()>& reader) const {
  engine_->passes().change_weights(call, [&] {
    engine_->updater().check_all_steps();
    reader();
    return false;
  });
}

void StateDict::write(const char* call, const std::function<void()>& writer) const {
  engine_->passes().write_slices(call, writer);
}

bool is_sharded_parameter(const at::Tensor& tensor) { return owner_of(tensor) != nullptr; }

}  // namespace tandem::detail
