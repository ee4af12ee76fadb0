#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "data/storage/blob.h"
#include "data/storage/local.h"
#include "tandem/storage_options.h"

namespace tandem::detail {

/// What the cache fetches and keeps as one: a range of a blob, or all that a gzipped blob holds.
struct Extent {
  std::shared_ptr<const Blob> blob;
  std::int64_t begin = 0;
  std::int64_t end = 0;
  bool gzipped = false;
};

/// A folder of extents with a cap on its size, from which the least recently used go first. Any
/// threads and processes of a host may share it: file locks let only one fetch an extent, and a
/// process that dies leaves nothing that the others would trust or wait for.
class Cache {
 public:
  explicit Cache(const StorageOptions& options);

  /// The least capacity that holds `bytes` of extents. The ledger, a file with their total size,
  /// counts towards the cap too.
  static std::int64_t capacity_for(std::int64_t bytes) { return bytes + kLedgerBytes; }
  std::int64_t capacity() const { return capacity_; }
  /// The extent's bytes, from 0. They stay readable even if they are evicted.
  std::shared_ptr<const Blob> open(const Extent& extent) const;
  /// Marks an extent as used, and says whether it is there.
  bool touch(const Extent& extent) const;
  /// Fetches an extent, unless it is there or another thread or process is fetching it.
  void prefetch(const Extent& extent) const;
  /// Keeps an extent that the caller has read anyway.
  void keep(const Extent& extent, std::string_view bytes) const;

  /// Where the index of a shard is kept. Indexes are small, and are neither counted nor evicted.
  std::filesystem::path index_path(const Blob& shard) const;
  /// Waits until nobody else holds `name`, and holds it as long as the descriptor lives.
  Descriptor lock(const std::string& name) const;

 private:
  static constexpr std::int64_t kLedgerBytes = sizeof(std::int64_t);

  std::int64_t room_for_extents() const { return capacity_ - kLedgerBytes; }
  Descriptor try_lock(const std::string& name, bool wait) const;
  Descriptor find(const std::string& name) const;
  /// The caller holds `name`.
  Descriptor store(const std::string& name, const Extent& extent, const Blob& source,
                   std::int64_t offset) const;
  void grow(const Descriptor& file, std::int64_t from, std::int64_t to) const;
  /// Evicts until at most `goal` bytes are left, if it can, and returns how many are.
  std::int64_t shrink_to(std::int64_t goal) const;
  [[noreturn]] void fail(const std::string& reason) const;

  std::filesystem::path folder_;
  std::string extents_;
  std::int64_t capacity_;
  mutable std::atomic<bool> has_counted_ = false;
};

}  // namespace tandem::detail
