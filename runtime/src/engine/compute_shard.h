#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "engine/shard_spec.h"
#include "schedule/layout.h"

namespace tandem::detail {

/// This rank's part of a unit's weight buffer, kept on the device in the dtypes that are gathered.
/// It holds nothing unless `spec.has_compute_shard()`.
class ComputeShard {
 public:
  /// Both outlive it.
  ComputeShard(const Layout& layout, const ShardSpec& spec);

  /// Its parts of the segments, one after another, so the FP8 segment's comes first.
  const at::Tensor& bytes() const { return bytes_; }
  /// With offloading, its part of the FP8 segment in bf16, where it waits for the scales.
  /// Otherwise, or if there is no such segment, undefined.
  const at::Tensor& fp8_source() const { return fp8_source_; }
  /// Of both.
  std::int64_t nbytes() const;

  /// Casts flat `values`, which are the shard's from `shard_start` on. Those of the FP8 segment go
  /// to `fp8_source`, if there is one.
  void store(std::int64_t shard_start, const at::Tensor& values) const;

 private:
  const Layout& layout_;
  const ShardSpec& spec_;
  at::Tensor bytes_;
  at::Tensor fp8_source_;
};

}  // namespace tandem::detail
