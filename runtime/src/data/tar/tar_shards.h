#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/order.h"
#include "data/storage/storage.h"
#include "data/tar/indexing.h"
#include "tandem/data_file.h"
#include "tandem/held_out.h"
#include "tandem/tar_sample.h"

namespace tandem::detail {

/// The samples of all shards of a pattern, by index. Thread-safe.
class TarShards : public std::enable_shared_from_this<TarShards> {
 public:
  TarShards(const std::string& pattern, std::int64_t shuffle_window, const StorageOptions& options,
            HeldOut held_out = HeldOut::kLeaveOut);

  std::int64_t size() const { return starts_.back(); }
  TarSample read(std::int64_t index) const;
  std::optional<std::int64_t> label(std::int64_t index) const;
  std::uint64_t digest() const;
  std::vector<DataFile> data_files() const;
  std::shared_ptr<const Order> order() const;

  /// The sample in `bytes`, the headers and members that an index entry spans. It points into them.
  static TarSample parse(const std::string& shard, std::string_view bytes);

 private:
  struct Piece {
    std::size_t shard;
    std::size_t first_entry;
    /// Its blob is null if the shard is read in place.
    Extent extent;
  };

  std::size_t piece_of(std::int64_t index) const;
  const TarIndex::Entry& entry(std::size_t piece, std::int64_t index) const;

  std::unique_ptr<Storage> storage_;
  std::vector<TarShard> shards_;
  std::vector<Piece> pieces_;
  std::vector<std::int64_t> starts_ = {0};  // each piece's first sample, and the count of all
  std::int64_t window_;
  bool uses_cache_ = false;
};

}  // namespace tandem::detail
