#pragma once

#include <condition_variable>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "world_state.h"

namespace tandem::detail {

/// Pinned memory for snapshots, which is kept between saves.
///
/// Pinning is slow, and holds a lock of the driver that other threads' launches need. So the memory
/// comes in blocks, and a thread can pin them ahead of the first save, with pauses in between.
class Staging {
 public:
  static constexpr std::int64_t kLargestBlock = 16 << 20;

  /// `system_root` is the folder that holds /proc and /sys.
  Staging(WorldState& world, std::filesystem::path system_root);
  /// Waits for the block that is being pinned, and so perhaps for the device.
  ~Staging();
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  /// Has the thread pin `bytes` in all. If it fails, it leaves the rest to `reserve`.
  void pin_ahead(std::int64_t bytes);
  /// Tells the thread to end, without waiting for it.
  void stop();

  /// Room for exactly `bytes`, cut at multiples of 64. Pins whatever is still missing. If the host
  /// has no room for that, it returns nothing, and frees all but one block.
  std::optional<std::vector<std::span<char>>> reserve(std::int64_t bytes);
  /// After that, a block through which to copy from the device. It is pageable if none can be
  /// pinned.
  std::span<char> transfer_block();

 private:
  struct Block {
    std::shared_ptr<void> memory;
    std::int64_t bytes;
  };

  void run();
  /// Throws unless the host has room for each of its ranks to grow as this one does to `bytes`.
  void check_room_for(std::int64_t bytes);
  /// Adds a block unless there are `bytes` already, and says whether it did.
  bool grow_towards(std::int64_t bytes);

  Backend& backend_;
  int ranks_of_host_;
  std::filesystem::path system_root_;
  bool has_warned_ = false;
  std::vector<char> pageable_;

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
