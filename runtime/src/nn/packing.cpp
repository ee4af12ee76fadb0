#include "nn/packing.h"

#include <cstring>

#include "kernels/cpu/cloned.h"

namespace tandem::detail {
namespace {

using Index = std::int64_t;

constexpr Index kSide = 8;
using Vector [[gnu::vector_size(kSide * sizeof(float))]] = float;
using Lanes [[gnu::vector_size(kSide * sizeof(int))]] = int;

#ifdef __clang__
#define TANDEM_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define TANDEM_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Lanes{__VA_ARGS__})
#endif

// Interleaves single elements, then pairs, then halves, each of which is one instruction.
void transpose_square(const float* from, Index from_stride, float* to, Index to_stride) {
  Vector a[kSide];
  Vector b[kSide];
  for (Index i = 0; i < kSide; ++i) std::memcpy(&a[i], from + (i * from_stride), sizeof(Vector));
  for (Index i = 0; i < kSide; i += 2) {
    b[i] = TANDEM_SHUFFLE(a[i], a[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
    b[i + 1] = TANDEM_SHUFFLE(a[i], a[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
  }
  for (Index i = 0; i < kSide; i += 2) {
    const Index source = i - (i % 4 / 2);
    a[i] = TANDEM_SHUFFLE(b[source], b[source + 2], 0, 1, 8, 9, 4, 5, 12, 13);
    a[i + 1] = TANDEM_SHUFFLE(b[source], b[source + 2], 2, 3, 10, 11, 6, 7, 14, 15);
  }
  for (Index i = 0; i < kSide / 2; ++i) {
    b[i] = TANDEM_SHUFFLE(a[i], a[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
    b[i + 4] = TANDEM_SHUFFLE(a[i], a[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
  }
  for (Index i = 0; i < kSide; ++i) std::memcpy(to + (i * to_stride), &b[i], sizeof(Vector));
}

void copy_singly(Matrix from, float* to, Index stride) {
  for (Index row = 0; row < from.rows; ++row) {
    for (Index column = 0; column < from.columns; ++column)
      to[(row * stride) + column] =
          from.data[(row * from.row_stride) + (column * from.column_stride)];
  }
}

}  // namespace

TANDEM_CLONED void pack(Matrix from, float* to, Index stride) {
  if (from.column_stride == 1) {
    for (Index row = 0; row < from.rows; ++row) {
#pragma omp simd
      for (Index column = 0; column < from.columns; ++column)
        to[(row * stride) + column] = from.data[(row * from.row_stride) + column];
    }
    return;
  }
  for (Index column = 0; column < from.columns; column += kSide) {
    for (Index row = 0; row < from.rows; row += kSide) {
      const auto square = from.part(row, column, kSide, kSide);
      float* place = to + (row * stride) + column;
      if (square.rows == kSide && square.columns == kSide) {
        transpose_square(square.data, from.column_stride, place, stride);
      } else {
        copy_singly(square, place, stride);
      }
    }
  }
}

}  // namespace tandem::detail
