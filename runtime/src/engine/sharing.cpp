#include "engine/sharing.h"

#include "engine/hooks.h"
#include "engine/module_tree.h"
#include "engine/unit.h"

namespace tandem::detail {
namespace {

// The bytes of its storage from a tensor's first element to its last.
std::pair<std::int64_t, std::int64_t> extent(const at::Tensor& tensor) {
  std::int64_t last = 0;
  for (std::int64_t i = 0; i < tensor.dim(); ++i) last += (tensor.size(i) - 1) * tensor.stride(i);
  const auto width = tensor.element_size();
  return {tensor.storage_offset() * width, (tensor.storage_offset() + last + 1) * width};
}

}  // namespace

void SharingCheck::add(const torch::nn::Module& module,
                       const std::vector<std::shared_ptr<Unit>>& units) {
  walk_tensors(module, [&](const TensorVisit& member) {
    const auto& tensor = member.tensor;
    if (overlap_ || !tensor.has_storage() || tensor.numel() == 0 || owner_of(tensor)) return;
    const auto [begin, end] = extent(tensor);

    for (const auto& unit : units) {  // a view taken after its base was sharded
      if (!unit->shares_memory_with(tensor)) continue;
      for (const auto* parameter : unit->all_parameters()) {
        const auto& base = parameter->tensor;
        if (base.storage().unsafeGetStorageImpl() == tensor.storage().unsafeGetStorageImpl() &&
            extent(base).first <= begin)
          overlap_.emplace(base, tensor);
      }
    }

    const auto& storage = tensor.storage();
    auto& spans =
        memories_
            .try_emplace(storage.unsafeGetStorageImpl(), Memory{storage.getWeakStorageImpl(), {}})
            .first->second.spans;
    for (const auto& span : spans) {
      if (span.tensor.is_same(tensor)) return;
      if ((span.sharded || member.shardable) && span.begin < end && begin < span.end) {
        overlap_.emplace(span.tensor, tensor);
      }
    }
    spans.push_back({tensor, member.shardable, begin, end});
  });
}

void SharingCheck::check(const torch::nn::Module& model) const {
  struct Use {
    std::string name;
    const Unit* unit;
  };
  const auto place = [](const Unit* unit) {
    return unit != nullptr ? concat("unit '", unit->name(), "'") : "the root";
  };
  std::unordered_map<const void*, Use> first_uses;
  walk_tensors(model, [&](const TensorVisit& member) {
    const Unit* unit = member.owner.unit.get();
    const auto& first =
        first_uses.try_emplace(member.tensor.unsafeGetTensorImpl(), Use{member.name, unit})
            .first->second;
    if (member.shardable && first.unit != unit) {
      throw Error(
          "[attach] '", first.name, "' in ", place(first.unit), " and '", member.name, "' in ",
          place(unit),
          " are one tensor, but weights cannot be shared between units. Put "
          "both in one unit or leave both in the root, or register it in the root alone and "
          "pass it to the unit as an argument");
    }
  });

  if (!overlap_) return;
  const auto name = [&](const at::Tensor& tensor) {
    const auto use = first_uses.find(tensor.unsafeGetTensorImpl());
    return use != first_uses.end() ? use->second.name : "a tensor that is no longer registered";
  };
  throw Error(
      "[attach] '", name(overlap_->first), "' and '", name(overlap_->second),
      "' are different tensors that share memory, which sharding would undo. To tie weights, "
      "register the same tensor twice, in one unit or in the root, and take views in forward");
}

}  // namespace tandem::detail
