#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "tandem/nn.h"

namespace tandem::detail {

/// The products of the LoRA adapters of layers that read one input, outside autograd. All tensors
/// are matrices with a row for each token. The "inner" one holds each adapter's scaled product of
/// the input and A, side by side, so that one product serves them all.
class Adapters {
 public:
  explicit Adapters(const std::vector<nn::Affine>& layers);

  bool empty() const { return parts_.empty(); }
  /// Whether every layer has one.
  bool cover_all() const { return cover_all_; }
  /// Room for the inner tensor of an input with the leading dimensions of `like`. Undefined without
  /// adapters.
  at::Tensor make_inner(const at::Tensor& like) const;

  /// Fills `inner`, and writes or adds to the adapted layers' columns of `y`.
  void forward(const at::Tensor& x, const at::Tensor& inner, const at::Tensor& y, bool adds) const;
  /// The gradient of the input's product with the A matrices.
  at::Tensor inner_gradient(const at::Tensor& dy) const;
  /// Writes or adds to `dx`.
  void input_gradient(const at::Tensor& d_inner, const at::Tensor& dx, bool adds) const;
  /// The gradients of A and of B for the layers that are `wanted`, as autograd is to get them. Both
  /// vectors have an entry for each layer.
  std::vector<at::Tensor> a_gradients(const at::Tensor& x, const at::Tensor& d_inner,
                                      const std::vector<bool>& wanted) const;
  std::vector<at::Tensor> b_gradients(const at::Tensor& inner, const at::Tensor& dy,
                                      const std::vector<bool>& wanted) const;

 private:
  struct Part {
    at::Tensor of_inner(const at::Tensor& all) const { return all.narrow(1, first, a.size(0)); }
    at::Tensor of_result(const at::Tensor& all) const { return all.narrow(1, column, b.size(0)); }

    at::Tensor a;
    at::Tensor b;
    double scale;
    std::size_t layer;
    /// Its first columns in the inner tensor and in the result.
    std::int64_t first;
    std::int64_t column;
  };

  at::Tensor joined_a() const;
  void apply_scales(const at::Tensor& inner) const;

  std::vector<Part> parts_;
  std::int64_t rank_ = 0;
  bool cover_all_ = true;
};

/// Registers the adapter of `layer` in the module that holds its weight, and declares it.
void register_adapter(torch::nn::Module& module, const nn::Affine& layer);

}  // namespace tandem::detail
