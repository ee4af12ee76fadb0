#pragma once

#include <cstring>
#include <memory>
#include <vector>

#include "support/job.h"
#include "world_state.h"

namespace tandem::test {

/// Values for the communication stream, in pinned memory, which a GPU can address too.
template <typename T>
class DeviceMemory {
 public:
  explicit DeviceMemory(const std::vector<T>& values)
      : count_(values.size()),
        memory_(world().state()->backend().allocate_pinned((count_ * sizeof(T)) + 1)) {
    std::copy(values.begin(), values.end(), data());
  }

  T* data() const { return static_cast<T*>(memory_.get()); }
  /// Waits for the communication stream.
  std::vector<T> read() const {
    world().state()->backend().drain();
    return {data(), data() + count_};
  }

 private:
  std::size_t count_;
  std::shared_ptr<void> memory_;
};

}  // namespace tandem::test
