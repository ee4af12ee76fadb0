#pragma once

#include <cstdint>
#include <string>

#include "data/storage/storage.h"

namespace tandem::detail {

/// Throws if the shards beside `description`, a tokens.json of launch/tokenize, hold fewer `tokens`
/// than it wrote. Nothing else shows that the last of them is missing.
void check_shard_total(Storage& storage, const std::string& description, std::int64_t tokens);

}  // namespace tandem::detail
