#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "tandem/models/decoder.h"

namespace tandem::models {

/// This rank's sums over a step's micro-batches, on the device. They are added outside the blocks,
/// so recomputation adds nothing.
class RoutingTotals {
 public:
  /// There is a counter for each expert of each sparse layer.
  explicit RoutingTotals(std::int64_t counters = 0) : counters_(counters) {}

  /// `load` is [sparse layers, experts].
  void add_load(const at::Tensor& load);
  /// A sum over targets, and their weighted count.
  void add_aux_loss(const at::Tensor& sum, const at::Tensor& count);
  /// Reduces them over the world, and starts anew. All ranks call it.
  RoutingMetrics take(World& world, bool has_aux_loss);

 private:
  const at::Tensor& sums(at::Device device);

  std::int64_t counters_;
  /// The load, then the auxiliary loss and its count: one tensor, for one all-reduce.
  at::Tensor sums_;
};

}  // namespace tandem::models
