#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "kernels/table.h"
#include "nn/node.h"
#include "nn/scaled_product.h"
#include "tandem/nn.h"

namespace tandem::detail {

/// Sets `fp8` in the layers whose weights an engine runs in FP8. Throws if one that has it set
/// already cannot run in FP8.
std::vector<nn::Affine> with_fp8(const char* call, std::vector<nn::Affine> layers);

/// Whether `second` follows `first` in one call of `allow_fp8`.
bool are_allowed_together(const at::Tensor& first, const at::Tensor& second);

/// What forward finds and backward uses again: the amax of the layers' input, and then one for each
/// layer whose weight is cast at each use. Zeros, or undefined if no layer has `fp8` set.
at::Tensor make_amaxes(const std::vector<nn::Affine>& layers);
/// For the kernel that makes the input to raise; undefined if `amaxes` is.
at::Tensor input_amax(const at::Tensor& amaxes);

/// The products of those layers that have `fp8` set, among layers that read one input, outside
/// autograd. `y` and `dy` are contiguous, and have the columns of all layers.
class Fp8Products {
 public:
  Fp8Products(const std::vector<nn::Affine>& layers, at::Tensor amaxes);

  bool empty() const { return groups_.empty(); }

  Fp8Matrix cast_input(const at::Tensor& x) const;
  /// Overwrites these layers' columns of `y`.
  void forward(const Fp8Matrix& x, const at::Tensor& y) const;

  /// Begins backward. It casts `dy` for the next two, each of which frees the copy that it reads.
  /// `wanted` says for each layer whether its weight needs a gradient.
  void cast_gradient(const at::Tensor& dy, bool needs_dx, std::vector<bool> wanted);
  /// Overwrites `dx`.
  void input_gradient(const at::Tensor& dx);
  /// For each layer, what autograd is to get. It lets go of `x` before the products.
  Tensors weight_gradients(at::Tensor x);

 private:
  /// Neighbours whose weights have one scale, and take one product.
  struct Group {
    Tensors weights;
    Tensors biases;
    std::int64_t first_layer;
    std::int64_t first_column;
    std::int64_t columns = 0;
    kernels::Fp8Copies dy;
  };

  Fp8Matrix weights_of(const Group& group, bool for_backward) const;
  static at::Tensor bias_of(const Group& group);

  std::vector<Group> groups_;
  at::Tensor amaxes_;
  std::vector<bool> wanted_;
};

}  // namespace tandem::detail
