#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "nn/node.h"
#include "tandem/nn.h"

// The matrix products of linear layers, outside autograd.
namespace tandem::detail {

/// As a matrix, with the last dimension for its columns.
at::Tensor as_rows(const at::Tensor& x);

/// Writes or adds `a` times `b` to `to`, which may be fp32 where they are half precision.
void multiply_into(at::Tensor to, const at::Tensor& a, const at::Tensor& b, bool adds);

/// Throws unless the layers take rows of `width`.
void check_layers(const char* call, const std::vector<nn::Affine>& layers, std::int64_t width);

/// Linear layers that read one input, and whose results lie side by side.
class Products {
 public:
  explicit Products(std::vector<nn::Affine> layers);

  at::Tensor forward(const at::Tensor& x) const;
  at::Tensor input_gradient(const at::Tensor& dy) const;
  /// Each layer's weight gradient and bias gradient, where `needed`, from `first` on, asks for it.
  /// `x` may be undefined if no weight needs one.
  Tensors gradients(const at::Tensor& x, const at::Tensor& dy, const std::vector<bool>& needed,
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
  std::vector<Run> runs_;
  std::int64_t columns_ = 0;
};

}  // namespace tandem::detail
