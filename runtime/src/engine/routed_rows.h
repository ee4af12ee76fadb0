#pragma once

#include <cstdint>

namespace tandem::detail {

/// One of a world's `shared` objects: how many rows an expert group has brought to this rank's
/// experts so far. What a call saves grows with those, though its inputs stay the same.
struct RoutedRows {
  std::int64_t count = 0;
};

}  // namespace tandem::detail
