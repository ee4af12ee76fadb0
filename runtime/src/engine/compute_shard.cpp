#include "engine/compute_shard.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "engine/parameter.h"

namespace tandem::detail {

ComputeShard::ComputeShard(const Layout& layout, const ShardSpec& spec)
    : layout_(layout), spec_(spec) {
  if (!spec.has_compute_shard()) return;
  const auto on_device = at::device(spec.device);
  bytes_ = at::zeros({layout.shard_bytes}, on_device.dtype(at::kByte));
  if (spec.offloads() && layout.fp8_part() > 0)
    fp8_source_ = at::zeros({layout.fp8_part()}, on_device.dtype(at::kBFloat16));
}

std::int64_t ComputeShard::nbytes() const {
  return static_cast<std::int64_t>((bytes_.defined() ? bytes_.nbytes() : 0) +
                                   (fp8_source_.defined() ? fp8_source_.nbytes() : 0));
}

void ComputeShard::store(std::int64_t shard_start, const at::Tensor& values) const {
  for (const auto& segment : layout_.segments) {
    const auto begin = std::max(shard_start, segment.shard_start);
    const auto end = std::min(shard_start + values.numel(), segment.shard_start + segment.part);
    if (begin >= end) continue;
    const auto part = segment.width == 1
                          ? fp8_source_
                          : own_part(bytes_, segment).view(spec_.dtype_of_width(segment.width));
    if (!part.defined()) continue;
    part.narrow(0, begin - segment.shard_start, end - begin)
        .copy_(values.narrow(0, begin - shard_start, end - begin));
  }
}

}  // namespace tandem::detail
