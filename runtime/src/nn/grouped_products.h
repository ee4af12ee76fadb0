#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "kernels/table.h"

namespace tandem::detail {

/// Whether `_grouped_mm` multiplies `rows` by these stacked weights in one launch. Elsewhere it
/// would copy the offsets to the host for each product, or fail.
bool has_grouped_kernel(const at::Tensor& weights, std::int64_t rows);

/// Waits for the device.
std::vector<std::int64_t> to_numbers(const at::Tensor& integers);

/// Products of rows that are sorted into groups, each with a matrix of its own, outside autograd.
/// All rows belong to a group, so no result has a row that was not written.
struct GroupedProducts {
  /// Rows of [*, K] by the transposes of [groups, N, K].
  at::Tensor forward(const at::Tensor& x, const at::Tensor& weights) const;
  /// Rows of [*, N] by the weights themselves.
  at::Tensor input_gradient(const at::Tensor& dy, const at::Tensor& weights) const;
  void weight_gradient(const at::Tensor& dy, const at::Tensor& x,
                       const kernels::Destination& to) const;

  /// As `SortedChoices::ends`.
  at::Tensor ends;
  /// The same numbers, for a product for each group. Empty for `_grouped_mm`.
  std::vector<std::int64_t> host_ends;
};

}  // namespace tandem::detail
