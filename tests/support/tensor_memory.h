#pragma once

#include <cstdint>
#include <functional>

namespace tandem::test {

/// What libtorch's CPU allocator was asked for. Scalars, up to 64 bytes, are not counted.
struct TensorMemory {
  std::int64_t allocated = 0;
  /// The most bytes that were live at once, of those allocated meanwhile.
  std::int64_t peak = 0;
  /// Those still live at the end.
  std::int64_t kept = 0;
};

TensorMemory measure_tensors(const std::function<void()>& action);

}  // namespace tandem::test
