#pragma once

#include <cstdint>
#include <limits>

#include "tandem/held_out.h"
#include "tandem/storage_options.h"

namespace tandem {

enum class TokenDtype : std::uint8_t { kAuto, kUInt16, kUInt32 };

struct TokenOptions {
  std::int64_t seq_len = 0;
  /// Reading a token that is not below this throws, with its file and offset.
  std::int64_t vocab_size = std::numeric_limits<std::int64_t>::max();
  /// The type of tokens in files that have no header. kAuto tells it from their values, and
  /// refuses those that look like floating-point numbers or text.
  TokenDtype raw_dtype = TokenDtype::kAuto;
  /// Shuffles pieces of the shards, then samples within windows of this many. With 0, local files
  /// are shuffled as a whole, and remote ones in windows of a sixteenth of them or 256 MiB.
  std::int64_t shuffle_window = 0;
  StorageOptions storage;
  HeldOut held_out = HeldOut::kLeaveOut;
};

}  // namespace tandem
