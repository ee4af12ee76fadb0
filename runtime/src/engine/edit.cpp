#include "engine/edit.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <set>
#include <utility>

#include "device/inline_collective.h"
#include "engine/fingerprint.h"
#include "engine/hooks.h"
#include "engine/module_tree.h"

namespace tandem::detail {
namespace {

using PartOf = std::function<at::Tensor(const Layout::Segment&)>;

// Fills `whole` from its `part`, of which each member of the group has its own.
void gather_in_place(const PassDriver& passes, const Unit& unit, const at::Tensor& whole,
                     const at::Tensor& part, Group group) {
  if (part.numel() == 0) return;
  inline_collective(
      passes.world(), passes.model().label("editing " + unit.name()),
      [&](Communicator& communicator) {
        communicator.all_gather(part.const_data_ptr(), whole.data_ptr(), part.nbytes(),
                                DType::kUInt8, group);
      },
      group);
}

// Gives the parameters of one layout whole fp32 values, of which `part_of` has this rank's.
void gather_whole(const PassDriver& passes, const Unit& unit, const Layout& layout,
                  const std::vector<Parameter>& parameters, const PartOf& part_of) {
  const auto& sharding = unit.sharding();
  const auto flat =
      at::empty({layout.length}, at::dtype(at::kFloat).device(passes.model().device()));
  for (const auto& segment : layout.segments) {
    const auto part = flat.narrow(0, segment.own_start, segment.part);
    part.copy_(part_of(segment));
    gather_in_place(passes, unit, flat.slice(0, segment.start), part, sharding.group_of(segment));
  }
  for (const auto& parameter : parameters) {
    const auto& slot = parameter.slot;
    auto whole = flat.narrow(0, slot.start, slot.count);
    if (slot.expert_size > 1) {
      const auto own = std::exchange(whole, flat.new_empty({slot.count * slot.expert_size}));
      const auto part = whole.narrow(0, slot.first, slot.count);
      part.copy_(own);
      gather_in_place(passes, unit, whole, part, sharding.expert_group);
    }
    parameter.tensor.set_data(whole.view(parameter.shape));
  }
}

void make_whole(const PassDriver& passes, Unit& unit) {
  gather_whole(passes, unit, unit.layout(), unit.parameters(), [&](const auto& segment) {
    return unit.shard().narrow(0, segment.shard_start, segment.part);
  });
  const auto& frozen = unit.frozen();
  gather_whole(passes, unit, frozen.layout(), frozen.parameters(),
               [&](const auto& segment) { return frozen.values_of(segment); });
}

// Copies the first replica's `values` to the others, which may have written other values, such as
// random ones.
void align_replicas(const PassDriver& passes, const Unit& unit, const at::Tensor& values) {
  const auto& sharding = unit.sharding();
  if (!sharding.is_replicated()) return;
  if (!sharding.is_first_replica) values.zero_();
  inline_collective(passes.world(), passes.model().label("editing " + unit.name()),
                    [&](Communicator& communicator) {
                      communicator.sum(values.data_ptr<float>(), values.numel(), sharding.replicas);
                    });
}

// The same for a unit's shard, which passes through the device in fp32 if it is not there already.
void align_shards(const PassDriver& passes, const Unit& unit) {
  if (!unit.sharding().is_replicated()) return;
  const auto& shard = unit.shard();
  if (!unit.is_offloaded() && shard.scalar_type() == at::kFloat) {
    align_replicas(passes, unit, shard);
    return;
  }
  for (std::int64_t start = 0; start < shard.numel(); start += kShardPiece) {
    const auto piece = shard.slice(0, start, start + kShardPiece);
    const auto staged = piece.to(passes.model().device(), at::kFloat, false, true);
    align_replicas(passes, unit, staged);
    piece.copy_(staged);
  }
}

at::Tensor edited_part(const Parameter& parameter) {
  return parameter.tensor.reshape({-1})
      .slice(0, parameter.slot.begin, parameter.slot.end)
      .to(parameter.slice.device(), at::kFloat);
}

// Copies this rank's part of an edited parameter into the shard. Returns whether that changed it.
bool store_edited(const Unit& unit, const Parameter& parameter) {
  const auto part = edited_part(parameter).to(parameter.slice.scalar_type());
  if (part.equal(parameter.slice)) return false;
  unit.shard().narrow(0, parameter.slot.shard_start, part.numel()).copy_(part);
  return true;
}

// Stores the frozen parameters that any rank has changed, and returns whether there are any. The
// others keep their origin, and with it the precision of their files.
bool store_edited_frozen(const PassDriver& passes, Unit& unit) {
  auto& parameters = unit.frozen_parameters();
  if (parameters.empty()) return false;
  std::vector<std::uint8_t> changed;
  changed.reserve(parameters.size());
  for (const auto& parameter : parameters)
    changed.push_back(edited_part(parameter).equal(parameter.slice.to(at::kFloat)) ? 0 : 1);
  passes.world().host().merge_flags(passes.model().label("editing " + unit.name()), changed);
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (changed[i] == 0) continue;
    auto& parameter = parameters[i];
    const auto part = edited_part(parameter).clone(at::MemoryFormat::Contiguous);
    align_replicas(passes, unit, part);
    parameter.slice.copy_(part);
    parameter.origin = {.fingerprint = fingerprint_of(part, parameter.slot.begin)};
  }
  return std::ranges::count(changed, 1) > 0;
}

}  // namespace

std::vector<Unit*> units_under(const torch::nn::Module& module, const Model& model) {
  std::set<const Unit*> owners;
  walk_tensors(module, [&](const TensorVisit& member) {
    if (!member.shardable) return;
    const auto owner = owner_of(member.tensor);
    if (!owner || !model.contains(*owner)) {
      throw Error("[edit] parameter '", member.name, "' is not part of this engine's model");
    }
    owners.insert(owner.get());
  });
  auto units = model.scheduled_units();
  std::erase_if(units, [&](const Unit* unit) { return !owners.contains(unit); });
  return units;
}

void edit_units(PassDriver& passes, const std::vector<Unit*>& units,
                const std::function<void()>& function) {
  const auto edit = [&] {
    const auto restore = c10::make_scope_exit([&] {
      for (auto* unit : units) unit->restore_views();
    });
    for (auto* unit : units) make_whole(passes, *unit);
    function();

    for (auto* unit : passes.model().scheduled_units()) {
      if (std::ranges::count(units, unit) == 0) unit->check_parameters();
      unit->check_slices(true);
    }
    passes.check_untracked_writes("engine.edit");

    for (auto* unit : units) {
      for (const auto* parameter : unit->all_parameters()) {
        if (parameter->tensor.sizes() == parameter->shape) continue;
        throw Error("[edit] parameter '", parameter->name(), "' was given shape ",
                    parameter->tensor.sizes(), " in place of ", at::IntArrayRef(parameter->shape));
      }
    }
    passes.model().wait_for_readers();
    std::uint8_t changed = 0;
    for (auto* unit : units) {
      for (const auto& parameter : unit->parameters())
        changed |= store_edited(*unit, parameter) ? 1 : 0;
      changed |= store_edited_frozen(passes, *unit) ? 1 : 0;
    }
    // Loading replaces buffers with tensors that may be on another device.
    const auto device = passes.model().device();
    for (const auto& [name, tensor] : passes.model().unsharded()) {
      if (tensor.device() != device) tensor.set_data(tensor.to(device));
    }
    passes.world().host().merge_flags("the end of engine.edit", {&changed, 1});
    if (changed == 0) return false;
    for (const auto* unit : units) align_shards(passes, *unit);
    return true;
  };
  passes.change_weights("engine.edit", edit, units);
}

void edit_slices(PassDriver& passes, const std::function<void()>& function) {
  passes.write_slices("engine.edit_slices", [&] {
    function();
    passes.model().root().check_parameters();
    // Where the root is bound to its shard, its checksum has rightly changed too.
    passes.model().root().binding().accept_local_writes();
    if (!passes.binds_shards() || passes.model().has_compute_shards())
      passes.check_untracked_writes("the end of engine.edit_slices");
    for (const auto* unit : passes.model().scheduled_units()) align_shards(passes, *unit);
  });
}

}  // namespace tandem::detail
