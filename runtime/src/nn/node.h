#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

// How the fused layers take part in autograd, and in the engine's backward.
namespace tandem::detail {

using Tensors = std::vector<at::Tensor>;

/// Gets the saved tensors, the outputs' gradients and which inputs need one, and returns those.
/// An output that was not used has an undefined gradient, but some output has one.
using Backward = std::function<Tensors(const Tensors& saved, const Tensors& gradients,
                                       std::vector<bool> needed)>;

/// Runs `forward` outside autograd, and gives its outputs one node that leads to `inputs`. Inputs
/// and saved tensors may be undefined. Outputs must be new tensors, and no views.
Tensors as_one_node(const char* name, const Tensors& inputs, const Tensors& saved,
                    const std::function<Tensors()>& forward, Backward backward);

/// Whether libtorch's own operations have to do, since they know about autocast and promotion, and
/// name what is wrong with a device or a layout.
bool needs_plain_operations(const Tensors& operands);

/// Where a weight's gradient is to be written during backward: the engine's buffer if nothing else
/// waits for it, or else a new tensor.
class WeightGradient {
 public:
  /// With `sums`, a new tensor is wide enough to be added to many times.
  explicit WeightGradient(const at::Tensor& weight, bool sums = false);

  /// What the node returns.
  at::Tensor for_autograd() const { return is_buffer_ ? at::Tensor() : place.to(dtype_); }

  at::Tensor place;
  /// Whether `place` holds something to add to. Otherwise all of it must be overwritten.
  bool adds = false;

 private:
  at::ScalarType dtype_;
  bool is_buffer_ = false;
};

}  // namespace tandem::detail
