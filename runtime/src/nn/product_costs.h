#pragma once

#include <vector>

#include "nn/costs.h"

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
  Symbol forward(const Symbol& x) const;
  /// Undefined unless the input's gradient or that of an A needs it.
  Symbol inner_gradient(const Symbol& dy, bool needs_dx) const;
  Symbol input_gradient(const Symbol& dy) const;
  /// Those that are needed, straight into the engine's buffer.
  void parameter_gradients(const Symbol& dy) const;

  /// Charges the products of each row of `x` with the weights alone.
  void multiply_rows(const Symbol& x) const;

 private:
  /// The products with each B, and a scaling; or the one with all A matrices, which are joined.
  void multiply_by_b(const Symbol& like) const;
  void multiply_by_a(const Symbol& like) const;
  void adapter_gradients(const Symbol& dy) const;

  std::vector<Affine> layers_;
  std::vector<Affine> adapted_;
  /// The weights, with those that take one product joined into one.
  Symbols matrices_;
  double inputs_;
  /// The sum of the adapters' ranks.
  double rank_ = 0;
};

}  // namespace tandem::detail::cost
