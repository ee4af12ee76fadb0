#pragma once

#include <ATen/core/Tensor.h>

namespace tandem {
class Engine;
}

// All that the fast layers need of an engine.
namespace tandem::detail {

/// Where a backward node writes a weight's gradient: straight into the engine's gradient buffer if
/// nothing else needs that gradient, and otherwise into a new tensor that the node returns.
class WeightGradient {
 public:
  /// With `sums`, a new tensor has a dtype that is wide enough to be added to many times.
  explicit WeightGradient(const at::Tensor& weight, bool sums = false);

  /// What the node returns for the weight.
  at::Tensor for_autograd() const { return is_buffer_ ? at::Tensor() : place.to(dtype_); }

  at::Tensor place;
  /// Whether `place` holds something to add to. Otherwise all of it must be overwritten.
  bool adds = false;

 private:
  at::ScalarType dtype_;
  bool is_buffer_ = false;
};

/// Adds to the loss that the next step reports, for a loss whose value backward has computed.
void add_to_step_loss(Engine& engine, const at::Tensor& loss);

}  // namespace tandem::detail
