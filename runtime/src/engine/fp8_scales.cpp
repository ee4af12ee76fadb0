#include "engine/fp8_scales.h"

#include <ATen/ATen.h>

#include <cstdint>
#include <map>
#include <utility>

#include "device/inline_collective.h"

namespace tandem::detail {
namespace {

// In floats. Some versions of cuBLAS want a scale aligned to 16 bytes.
constexpr std::int64_t kScaleStride = 4;

}  // namespace

Fp8Scales::Fp8Scales(const std::vector<std::shared_ptr<Unit>>& units, bool frozen,
                     std::string label)
    : label_(std::move(label)) {
  std::vector<std::pair<Parameter*, std::int64_t>> scale_of;
  std::int64_t length = 0;
  for (const auto& unit : units) {
    std::map<std::uint64_t, std::int64_t> by_group;
    for (auto& parameter : frozen ? unit->frozen_parameters() : unit->parameters()) {
      if (!parameter.in_fp8) continue;
      const auto [entry, is_new] = by_group.emplace(parameter.fp8_mark.group, length);
      if (is_new) length += kScaleStride;
      scale_of.emplace_back(&parameter, entry->second);

      // The FP8 segment comes first, so an element's place in the shard is that of its byte.
      const auto& slot = parameter.slot;
      if (slot.begin == slot.end) continue;
      const auto part_of = [&](const at::Tensor& shard) {
        return shard.narrow(0, slot.shard_start, slot.end - slot.begin);
      };
      slices_.from.push_back(part_of(frozen ? unit->frozen().fp8_source() : unit->fp8_source()));
      slices_.to.push_back(
          part_of(frozen ? unit->frozen().shard() : unit->compute_shard().bytes()));
      slices_.scale_of.push_back(entry->second);
    }
  }
  if (length == 0) return;

  // One allocation, which the units keep alive while the all-reduce may still use it.
  const auto both =
      at::zeros({2, length}, units.front()->compute_shard().bytes().options().dtype(at::kFloat));
  slices_.amaxes = both[0];
  slices_.inverse_scales = both[1];
  for (const auto& [parameter, index] : scale_of) parameter->fp8_scale = scales()[index];
}

void Fp8Scales::find_maxima() const {
  if (empty()) return;
  maxima().zero_();
  table().raise_amaxes(slices_);
}

// As integers, since a maximum of floats may drop a NaN.
void Fp8Scales::all_reduce(Communicator& communicator) const {
  communicator.all_reduce(maxima().data_ptr(), maxima().numel(), DType::kInt32, Reduction::kMax);
}

void Fp8Scales::share_maxima(WorldState& world) const {
  if (!empty() && world.size() > 1) all_reduce(world.collective(label_));
}

void Fp8Scales::cast_inline(WorldState& world) const {
  if (empty()) return;
  find_maxima();
  inline_collective(world, label_, [&](Communicator& communicator) { all_reduce(communicator); });
  quantize();
}

void Fp8Scales::quantize() const {
  if (!empty()) table().slices_to_fp8(slices_);
}

}  // namespace tandem::detail
