#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <memory>

namespace tandem::detail {

/// Measures the bytes of a device's tensors. On the CPU it counts those that are made while a meter
/// exists.
class MemoryMeter {
 public:
  explicit MemoryMeter(c10::Device device);
  ~MemoryMeter();
  MemoryMeter(const MemoryMeter&) = delete;
  MemoryMeter& operator=(const MemoryMeter&) = delete;

  /// Has meters count `memory`, which is not from libtorch's allocator, while the result lives.
  static std::shared_ptr<void> count(c10::Device device, const std::shared_ptr<void>& memory,
                                     std::int64_t bytes);

  std::int64_t live() const;
  /// The most bytes that were live since the last call. On a GPU this resets libtorch's own peak.
  std::int64_t take_peak();

 private:
  c10::Device device_;
};

}  // namespace tandem::detail
