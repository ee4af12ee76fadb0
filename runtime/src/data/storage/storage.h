#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "data/storage/blob.h"
#include "data/storage/cache.h"
#include "data/storage/remote.h"
#include "tandem/storage_options.h"

namespace tandem::detail {

/// A file or object that a pattern leads to.
struct Found {
  std::string address;
  /// The end of the address: below the folder, or from the pattern's first part that varies.
  std::string name;
  /// How it was found: by listing a folder, or by matching a wildcard.
  bool in_folder = false;
  bool by_wildcard = false;
  /// Whether the pattern names the file, or names its role as "*_val_*" does.
  bool is_named = true;
};

/// Where one data set's shards come from: disks, servers, and the cache. Thread-safe.
class Storage {
 public:
  explicit Storage(StorageOptions options);
  ~Storage();
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;

  const StorageOptions& options() const { return options_; }
  /// What a pattern's braces, wildcards and folders stand for. Hidden files are skipped.
  std::vector<Found> find(const std::string& pattern);
  std::shared_ptr<const Blob> open(const std::string& address);
  /// The same, but null if it is not there.
  std::shared_ptr<const Blob> open_if_there(const std::string& address);

  /// Made at the first call.
  const Cache& cache();
  /// Throws unless the cache can hold what shuffling in windows needs at a time.
  void check_room(std::int64_t total, std::int64_t window, std::int64_t largest_piece);
  /// Fetches these in the background and in order, in place of any that are still waiting.
  void read_ahead(const std::vector<Extent>& extents);

 private:
  Remote& remote(const std::string& url);
  void find_local(const std::string& path, std::vector<Found>& found);
  void find_remote(const std::string& url, std::vector<Found>& found);
  void work();

  StorageOptions options_;
  std::mutex mutex_;
  std::shared_ptr<Remote> remote_;
  std::optional<Cache> cache_;
  std::condition_variable has_work_;
  std::deque<Extent> wanted_;
  bool stopping_ = false;
  std::vector<std::thread> readers_;
};

}  // namespace tandem::detail
