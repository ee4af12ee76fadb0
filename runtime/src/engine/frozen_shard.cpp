#include "engine/frozen_shard.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <utility>

#include "engine/fingerprint.h"
#include "engine/segments.h"

namespace tandem::detail {

void throw_unfrozen(const std::string& name) {
  throw Error("[Engine] requires_grad was turned on for '", name,
              "', which is frozen for good and has no fp32 copy to train. Leave it off; or, to "
              "train it later, call requires_grad_(false) in place of tandem::freeze");
}

FrozenShard::FrozenShard(std::vector<Parameter> parameters, const Sharding& sharding,
                         at::Device device)
    : parameters_(std::move(parameters)),
      sharding_(sharding),
      layout_(lay_out(parameters_, sharding)),
      shard_(at::zeros({layout_.shard_bytes}, at::dtype(at::kByte).device(device))),
      fp8_source_(at::zeros({layout_.fp8_part()}, shard_.options().dtype(at::kBFloat16))),
      binding_(device, layout_.sent_bytes, local_parts(shard_, layout_)) {
  const at::NoGradGuard no_grad;
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    auto& parameter = parameters_[i];
    const auto& slot = layout_.slots[i];
    const auto values = take_slot(parameter, slot);
    const auto segment = std::ranges::find_if(layout_.segments, [&](const auto& each) {
      return each.width == parameter.gathered_width() && each.experts == (slot.expert_size > 1);
    });
    parameter.slice = segment == layout_.segments.end()  // all of this kind are empty
                          ? at::empty({0}, shard_.options().dtype(parameter.dtype))
                          : values_of(*segment).narrow(0, slot.shard_start - segment->shard_start,
                                                       values.numel());
    parameter.slice.copy_(values);
    parameter.origin.fingerprint = fingerprint_of(values, slot.begin);
    binding_.adopt(parameter);
  }
}

at::Tensor FrozenShard::values_of(const Layout::Segment& segment) const {
  if (segment.width == 1) return fp8_source_;
  const auto member = std::ranges::find(parameters_, segment.width, &Parameter::gathered_width);
  return own_part(shard_, segment).view(member->dtype);
}

void FrozenShard::copy_to(const at::Tensor& buffer) const {
  if (buffer_bytes() == 0) return;
  for (const auto& segment : layout_.segments) {
    if (segment.is_local()) continue;
    buffer.narrow(0, segment.own_byte_start(), segment.part_bytes())
        .copy_(own_part(shard_, segment));
  }
}

void FrozenShard::gather(WorldState& world, const std::string& label, const at::Tensor& buffer,
                         bool in_place) const {
  if (buffer_bytes() == 0) return;
  for (const auto& segment : layout_.segments) {
    if (segment.is_local()) continue;
    gather_segment(world.collective(label), segment, sharding_, buffer,
                   in_place ? at::Tensor() : own_part(shard_, segment));
  }
}

void FrozenShard::bind(const at::Tensor& buffer) {
  binding_.bind(buffer_bytes() == 0 ? shard_ : buffer);
}

void FrozenShard::check_still_frozen() const {
  for (const auto& parameter : parameters_) {
    if (parameter.tensor.requires_grad()) throw_unfrozen(parameter.name());
  }
}

}  // namespace tandem::detail
