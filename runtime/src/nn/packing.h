#pragma once

#include <algorithm>
#include <cstdint>

namespace tandem::detail {

/// A view of floats, one of whose strides is 1.
struct Matrix {
  /// What there is of the `height` by `width` elements from this place on.
  Matrix part(std::int64_t row, std::int64_t column, std::int64_t height,
              std::int64_t width) const {
    return {data + (row * row_stride) + (column * column_stride), std::min(height, rows - row),
            std::min(width, columns - column), row_stride, column_stride};
  }

  const float* data;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t row_stride;
  std::int64_t column_stride;
};

/// Copies `from` into dense rows that lie `stride` apart.
void pack(Matrix from, float* to, std::int64_t stride);

}  // namespace tandem::detail
