#pragma once

#include <vector>

#include "nn/costs.h"

namespace tandem::detail::cost {

/// The costs of fp8_products.cpp: those of the layers whose weights the tape runs in FP8.
class Fp8Costs {
 public:
  /// A gradient's copies in FP8, for each group of layers. Those that are not needed are undefined.
  struct Gradient {
    Symbols straight;
    Symbols transposed;
  };

  explicit Fp8Costs(const std::vector<Affine>& layers);

  static bool covers(const Affine& layer);
  bool empty() const { return groups_.empty(); }

  /// Undefined if it is empty.
  Symbol cast_input(const Symbol& x) const;
  /// `y` has the columns of all layers.
  void forward(const Symbol& y) const;

  Gradient cast_gradient(const Symbol& dy, bool needs_dx) const;
  /// These two free the copies that they read.
  void input_gradient(const Symbol& dx, Gradient& dy) const;
  void weight_gradients(Symbol x, Gradient& dy) const;

 private:
  /// Neighbours that take one product. All are trained, or all are frozen.
  struct Group {
    /// Their weights, as one.
    Symbol matrix;
    int layers = 0;
    bool has_bias = false;
  };

  std::vector<Group> groups_;
};

}  // namespace tandem::detail::cost
