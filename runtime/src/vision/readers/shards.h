#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "tandem/storage_options.h"

namespace tandem::vision::detail {

/// Divides WebDataset shards by their names into "train", "val" and "test", and gives a pattern for
/// each. Shards of one kind that the pattern asks for by name are "train".
std::map<std::string, std::string> split_shards(const std::string& pattern,
                                                const StorageOptions& options);

/// A hash of each shard's address, the same however a local one is reached.
std::vector<std::uint64_t> shard_ids(const std::string& pattern, const StorageOptions& options);

}  // namespace tandem::vision::detail
