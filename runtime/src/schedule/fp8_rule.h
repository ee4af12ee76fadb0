#pragma once

#include <cstdint>
#include <span>

#include "schedule/layout.h"

namespace tandem::detail {

/// cuBLAS multiplies FP8 matrices only if their widths are multiples of this.
constexpr std::int64_t kFp8Multiple = 16;

/// The width of a transposed copy of `rows` rows.
constexpr std::int64_t padded_for_fp8(std::int64_t rows) { return round_up(rows, kFp8Multiple); }

enum class Fp8Fit : std::uint8_t { kFits, kTooSmall, kMisshapen };

/// Whether matrices of shapes [outputs[i], inputs], which are multiplied as one, run in FP8.
///
/// Each width must be a multiple of 16, so that each matrix is an operand on its own too. A product
/// gains in proportion to outputs · inputs and its casts cost in proportion to their sum, so the
/// harmonic mean of the joined matrix's widths must reach `min_width`.
constexpr Fp8Fit fp8_fit(std::span<const std::int64_t> outputs, std::int64_t inputs,
                         std::int64_t min_width) {
  const auto is_aligned = [](std::int64_t width) { return width > 0 && width % kFp8Multiple == 0; };
  if (!is_aligned(inputs)) return Fp8Fit::kMisshapen;
  std::int64_t joined = 0;
  for (const auto width : outputs) {
    if (!is_aligned(width)) return Fp8Fit::kMisshapen;
    joined += width;
  }
  return 2 * joined * inputs / (joined + inputs) < min_width ? Fp8Fit::kTooSmall : Fp8Fit::kFits;
}

}  // namespace tandem::detail
