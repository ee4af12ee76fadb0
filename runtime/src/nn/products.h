#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "nn/adapters.h"
#include "nn/fp8_products.h"
#include "nn/matrix_run.h"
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

/// By libtorch's own operations, with autograd. Throws if the layer has `fp8` set.
at::Tensor plain_linear(const at::Tensor& x, const nn::Affine& layer);

/// The places of a layer's tensors among a node's inputs, and their number.
enum LayerTensor : std::uint8_t { kLayerWeight, kLayerBias, kLayerA, kLayerB, kLayerTensors };

/// Linear layers that read one input, and whose results lie side by side.
class Products {
 public:
  /// Layers that have `fp8` set need `amaxes`, from `make_amaxes`, with the input's filled in.
  explicit Products(std::vector<nn::Affine> layers, at::Tensor amaxes = {});

  const Adapters& adapters() const { return adapters_; }

  /// It fills `inner`, which comes from the adapters' `make_inner`. Here and below, `x` is let go
  /// of early if only its copy in FP8 is needed.
  at::Tensor forward(at::Tensor x, const at::Tensor& inner = {}) const;

  /// Comes before the next two. `needed`, from `first` on, says which of the layers' tensors need a
  /// gradient.
  void begin_backward(const at::Tensor& dy, bool needs_dx, const std::vector<bool>& needed,
                      std::size_t first);
  /// `d_inner` comes from the adapters' `inner_gradient`, if there are any.
  at::Tensor input_gradient(const at::Tensor& dy, const at::Tensor& d_inner);
  /// The gradients of each layer's tensors. `x` may be undefined if no weight and no A needs one,
  /// and `d_inner` if no A does.
  Tensors gradients(at::Tensor x, const at::Tensor& inner, const at::Tensor& dy,
                    const at::Tensor& d_inner);

 private:
  /// For each layer, whether this tensor of it needs a gradient.
  std::vector<bool> wanted(LayerTensor tensor) const;

  std::vector<nn::Affine> layers_;
  Adapters adapters_;
  Fp8Products fp8_;
  /// Of the other layers.
  std::vector<MatrixRun> runs_;
  std::int64_t columns_ = 0;
  std::vector<bool> needed_;
};

}  // namespace tandem::detail
