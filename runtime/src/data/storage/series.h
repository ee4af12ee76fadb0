#pragma once

#include <span>
#include <string_view>

#include "data/storage/storage.h"

namespace tandem::detail {

/// Ends the message about a missing shard.
inline constexpr std::string_view kMissingShardRemedy =
    "; fetch it again, or go without it with allow_missing_shards (--allow-missing-shards)";

/// Throws if `shards`, as a folder or a wildcard gave them, are numbered and lack one. A shard that
/// exists but does not match the wildcard is not missing.
void check_series(Storage& storage, std::span<const Found> shards);

/// Throws if one of `others`, which lay among `shards`, is a shard that is still packed or not
/// wholly downloaded, such as "03.bin.zst" or "03.tar.part" without "03.bin" or "03.tar".
void check_none_unfinished(const Storage& storage, std::span<const Found> shards,
                           std::span<const Found> others,
                           std::span<const std::string_view> suffixes);

}  // namespace tandem::detail
