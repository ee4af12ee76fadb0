#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "tandem/error.h"

namespace tandem::detail {

/// How many of `size` samples `fraction` is, such that it and the rest each have one.
inline std::int64_t split_off(const char* dataset, std::int64_t size, double fraction) {
  if (std::isnan(fraction) || fraction <= 0 || fraction >= 1)
    throw Error("[", dataset, "] the fraction to split off is ", fraction,
                "; use one between 0 and 1");
  if (size < 2)
    throw Error("[", dataset,
                "] a single sample cannot be split; use more data or shorter sequences");
  return std::clamp<std::int64_t>(std::llround(fraction * static_cast<double>(size)), 1, size - 1);
}

}  // namespace tandem::detail
