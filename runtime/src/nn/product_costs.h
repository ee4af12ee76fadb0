#pragma once

#include <vector>

#include "nn/costs.h"
#include "nn/fp8_costs.h"

namespace tandem::detail::cost {

/// The costs of products.cpp and adapters.cpp: layers that read one input, with their results side
/// by side. `inner` is what their adapters' A matrices make of that input.
class ProductCosts {
 public:
  explicit ProductCosts(std::vector<Affine> layers);

  /// `inputs`, and then all of the layers' parameters.
  Symbols with_parameters(Symbols inputs) const;
  /// Whether a parameter's gradient needs the input.
  bool reads_input() const;

  /// Room for `inner`; undefined without adapters.
  Symbol make_inner(const Symbol& x) const;
  /// Here and below, `x` is let go of early if only its copy in FP8 is needed.
  Symbol forward(Symbol x) const;
  Fp8Costs::Gradient begin_backward(const Symbol& dy, bool needs_dx) const;
  /// Undefined unless the input's gradient or that of an A needs it.
  Symbol inner_gradient(const Symbol& dy, bool needs_dx) const;
  Symbol input_gradient(const Symbol& dy, Fp8Costs::Gradient& in_fp8) const;
  /// Those that are needed, straight into the engine's buffer. The first leaves out weights in FP8.
  void parameter_gradients(const Symbol& dy) const;
  void parameter_gradients(const Symbol& dy, Symbol x, Fp8Costs::Gradient& in_fp8) const;

  /// Charges the products of each row of `x` with the weights that are not in FP8.
  void multiply_rows(const Symbol& x) const;

 private:
  /// The products with each B, and a scaling; or the one with all A matrices, which are joined.
  void multiply_by_b(const Symbol& like) const;
  void multiply_by_a(const Symbol& like) const;
  void adapter_gradients(const Symbol& dy) const;

  std::vector<Affine> layers_;
  std::vector<Affine> adapted_;
  Fp8Costs fp8_;
  /// The other weights, with those that take one product joined into one.
  Symbols matrices_;
  double inputs_;
  double columns_ = 0;
  /// The sum of the adapters' ranks.
  double rank_ = 0;
};

}  // namespace tandem::detail::cost
