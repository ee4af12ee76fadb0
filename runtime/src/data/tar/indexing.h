#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "data/storage/storage.h"
#include "data/tar/tar_index.h"
#include "tandem/held_out.h"

namespace tandem::detail {

struct TarShard {
  /// Whether it can only be read from its start, so that the cache keeps it as one extent.
  bool is_one_piece() const { return gzipped || !blob->has_ranges(); }
  Extent whole() const { return {blob, 0, blob->size(), gzipped}; }

  std::string address;
  std::shared_ptr<const Blob> blob;
  bool gzipped = false;
  TarIndex index;
};

/// The shards that a pattern stands for. Each index comes from the cache, from beside the shard, or
/// from a scan, which one rank of the host makes for all.
std::vector<TarShard> index_shards(Storage& storage, const std::string& pattern, HeldOut held_out);

/// Scans local shards, and writes the index beside each.
void write_indexes_beside(Storage& storage, const std::string& pattern);

/// The size at which a piece of these shards ends, with the sample that reaches it.
std::int64_t piece_bytes(const std::vector<TarShard>& shards);

}  // namespace tandem::detail
