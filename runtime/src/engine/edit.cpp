#include "engine/edit.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <set>

#include "device/inline_collective.h"
#include "engine/module_tree.h"

namespace tandem::detail {
namespace {

at::Tensor gather_copy(WorldState& world, const Unit& unit) {
  if (unit.engine().sharding().group.size == 1) return unit.shard().clone();
  auto whole = at::empty({unit.layout().length}, unit.shard().options());
  for (const auto& segment : unit.layout().segments) {
    inline_collective(
        world, unit.engine().label("editing " + unit.name()), [&](Communicator& communicator) {
          communicator.all_gather(unit.shard().const_data_ptr<float>() + segment.shard_start,
                                  whole.data_ptr<float>() + segment.start, segment.part,
                                  DType::kFloat32, unit.engine().sharding().group);
        });
  }
  return whole;
}

void make_whole(WorldState& world, Unit& unit) {
  const auto whole = gather_copy(world, unit);
  for (const auto& parameter : unit.parameters()) {
    const auto& slot = parameter.slot;
    parameter.tensor.set_data(whole.narrow(0, slot.start, slot.count).view(parameter.shape));
  }
}

// Ranks that write other values, such as random ones, must not leave the groups with other models.
void align_replicas(EngineState& engine, const Unit& unit) {
  const auto& sharding = engine.sharding();
  if (!sharding.is_replicated()) return;
  if (!sharding.is_first_replica) unit.shard().zero_();
  inline_collective(
      engine.world(), engine.label("editing " + unit.name()), [&](Communicator& communicator) {
        communicator.sum(unit.shard().data_ptr<float>(), unit.shard().numel(), sharding.replicas);
      });
}

// Says whether that changed anything.
bool store(const Unit& unit, const Parameter& parameter) {
  const auto part = parameter.tensor.reshape({-1})
                        .slice(0, parameter.slot.begin, parameter.slot.end)
                        .to(parameter.slice.device(), at::kFloat);
  if (part.equal(parameter.slice)) return false;
  unit.shard().narrow(0, parameter.slot.shard_start, part.numel()).copy_(part);
  return true;
}

}  // namespace

std::vector<Unit*> units_under(const torch::nn::Module& module, EngineState& engine) {
  std::set<const Unit*> owners;
  walk_tensors(module, [&](const Member& member) {
    if (!member.shardable) return;
    const auto owner = Unit::owner_of(member.tensor);
    if (!owner || !owner->belongs_to(engine)) {
      throw Error("[edit] parameter '", member.name, "' is not part of this engine's model");
    }
    owners.insert(owner.get());
  });
  auto units = engine.model().scheduled_units();
  std::erase_if(units, [&](const Unit* unit) { return !owners.contains(unit); });
  return units;
}

void edit_units(EngineState& engine, const std::vector<Unit*>& units,
                const std::function<void()>& function) {
  engine.change_weights("engine.edit", [&] {
    const auto restore = c10::make_scope_exit([&] {
      for (auto* unit : units) unit->binding().restore();
    });
    for (auto* unit : units) make_whole(engine.world(), *unit);
    function();

    for (auto* unit : engine.model().scheduled_units()) {
      if (std::ranges::count(units, unit) == 0) unit->check_parameters();
      unit->check_slices(true);
    }
    engine.check_root("engine.edit");

    for (auto* unit : units) {
      for (const auto& parameter : unit->parameters()) {
        if (parameter.tensor.sizes() == parameter.shape) continue;
        throw Error("[edit] parameter '", parameter.name(), "' was given shape ",
                    parameter.tensor.sizes(), " in place of ", at::IntArrayRef(parameter.shape));
      }
    }
    std::uint8_t changed = 0;
    for (auto* unit : units) {
      for (const auto& parameter : unit->parameters()) changed |= store(*unit, parameter) ? 1 : 0;
    }
    // Loading replaces buffers with tensors that may be on another device.
    for (const auto& [name, tensor] : engine.model().unsharded()) {
      if (tensor.device() != engine.device()) tensor.set_data(tensor.to(engine.device()));
    }
    engine.world().host().merge_flags("the end of engine.edit", {&changed, 1});
    for (auto* unit : changed != 0 ? units : std::vector<Unit*>()) align_replicas(engine, *unit);
    return changed != 0;
  });
}

void edit_slices(EngineState& engine, const std::function<void()>& function) {
  engine.load("engine.edit_slices", [&] {
    function();
    engine.model().root().check_parameters();
    // A root that computes on its shard has just changed with it.
    if (!engine.binds_shards()) engine.check_root("the end of engine.edit_slices");
    for (const auto* unit : engine.model().scheduled_units()) align_replicas(engine, *unit);
  });
}

}  // namespace tandem::detail
