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

/// The same of the world's device. A GPU's allocator reports the bytes as they were asked for,
/// before it rounds them to blocks, but cannot leave scalars out.
TensorMemory measure_device_tensors(const std::function<void()>& action);
/// What scalars may add to a figure of the world's device: 0, or on a GPU 16 of its smallest
/// blocks.
std::int64_t room_for_scalars();

}  // namespace tandem::test
