#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "nn/adapters.h"
#include "nn/node.h"
#include "tandem/nn.h"

// The matrix products of linear layers, outside autograd.
namespace tandem::detail {

/// As a matrix, with the last dimension for its columns.
at::Tensor as_rows(const at::Tensor& x);

/// Writes or adds `a` times `b` to `to`, which may be fp32 where they are half precision.
void multiply_into(at::Tensor to, const at::Tensor& a, const at::Tensor& b, bool adds);

/// The layers with their adapters. Throws unless they take rows of `width`.
std::vector<nn::Affine> checked_layers(const char* call, std::vector<nn::Affine> layers,
                                       std::int64_t width);

/// By libtorch's own operations, with autograd.
at::Tensor plain_linear(const at::Tensor& x, const nn::Affine& layer);

/// The places of a layer's tensors among a node's inputs, and their number.
enum LayerTensor : std::uint8_t { kLayerWeight, kLayerBias, kLayerA, kLayerB, kLayerTensors };

/// Linear layers that read one input, and whose results lie side by side.
class Products {
 public:
  explicit Products(std::vector<nn::Affine> layers);

  const Adapters& adapters() const { return adapters_; }

  /// It fills `inner`, which comes from the adapters' `make_inner`.
  at::Tensor forward(const at::Tensor& x, const at::Tensor& inner = {}) const;
  /// `d_inner` comes from the adapters' `inner_gradient`, if there are any.
  at::Tensor input_gradient(const at::Tensor& dy, const at::Tensor& d_inner) const;
  /// The gradients of each layer's tensors, where `needed`, from `first` on, asks for them. `x` may
  /// be undefined if no weight and no A needs one, and `d_inner` if no A does.
  Tensors gradients(const at::Tensor& x, const at::Tensor& inner, const at::Tensor& dy,
                    const at::Tensor& d_inner, const std::vector<bool>& needed,
                    std::size_t first) const;

 private:
  /// Matrices that follow each other in memory, as one, and the result's columns that they make.
  struct Run {
    at::Tensor matrix;
    std::int64_t column;
    at::Tensor bias;
    bool adds = false;
  };

  static void extend(std::vector<Run>& runs, Run next);

  std::vector<nn::Affine> layers_;
  Adapters adapters_;
  std::vector<Run> runs_;
  std::int64_t columns_ = 0;
};

}  // namespace tandem::detail
