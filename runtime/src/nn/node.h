#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <vector>

// How the fused layers take part in autograd.
namespace tandem::detail {

using Tensors = std::vector<at::Tensor>;

/// Gets the saved tensors, the outputs' gradients and which inputs need one, and returns those.
/// An output that was not used has an undefined gradient, but some output has one.
using Backward = std::function<Tensors(const Tensors& saved, const Tensors& gradients,
                                       std::vector<bool> needed)>;

enum class NodeKind : std::uint8_t {
  kUsual,
  /// The nodes that make its last output's gradient send the amax of that along.
  kCastsToFp8,
  /// Its backward runs even if no output has a gradient, since other ranks wait for it.
  kCollective,
};

/// Runs `forward` outside autograd, and gives its outputs one node that leads to `inputs`. Inputs
/// and saved tensors may be undefined. Outputs must be new tensors, and no views. `saved` is
/// read after `forward`, which may fill it.
Tensors as_one_node(const char* name, const Tensors& inputs, const Tensors& saved,
                    const std::function<Tensors()>& forward, Backward backward,
                    NodeKind kind = NodeKind::kUsual);

/// Whether to fall back to libtorch's own operations, which handle autocast and type promotion, and
/// have errors for a wrong device or layout.
bool needs_plain_operations(const Tensors& operands);

}  // namespace tandem::detail
