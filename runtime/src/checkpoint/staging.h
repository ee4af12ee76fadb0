#pragma once

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "backend.h"

namespace tandem::detail {

/// Pinned memory for snapshots, which is kept between saves.
///
/// Pinning is slow, and holds a lock of the driver that other threads' launches need. So the memory
/// comes in blocks, and a thread can pin them ahead of the first save, with pauses in between.
class Staging {
 public:
  static constexpr std::int64_t kLargestBlock = 16 << 20;

  explicit Staging(Backend& backend) : backend_(backend) {}
  /// Waits for the block that is being pinned, and so perhaps for the device.
  ~Staging();
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  /// Has the thread pin `bytes` in all. If it fails, it leaves the rest to `reserve`.
  void pin_ahead(std::int64_t bytes);
  /// Tells the thread to end, without waiting for it.
  void stop();

  /// Room for exactly `bytes`, cut at multiples of 64. Pins whatever is still missing.
  std::vector<std::span<char>> reserve(std::int64_t bytes);

 private:
  struct Block {
    std::shared_ptr<void> memory;
    std::int64_t bytes;
  };

  void run();
  /// Adds a block unless there are `bytes` already, and says whether it did.
  bool grow_towards(std::int64_t bytes);

  Backend& backend_;

  /// Held while a block is pinned.
  std::mutex blocks_mutex_;
  std::vector<Block> blocks_;
  std::int64_t pinned_ = 0;

  std::mutex mutex_;
  std::condition_variable wake_;
  std::int64_t wanted_ = 0;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace tandem::detail
