#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "data/storage/blob.h"

namespace tandem::detail {

/// Where a file's tokens are, and how they are stored.
struct TokenFormat {
  enum class Kind : std::uint8_t { kText, kRaw, kDeclared };

  Kind kind = Kind::kDeclared;
  std::int64_t offset = 0;
  /// Bytes in a token. For raw tokens it is what their values suggest, or 0 if they do not.
  int width = 1;
  bool is_signed = false;
  bool big_endian = false;
  /// What raw tokens look like, if not like tokens.
  std::string_view lookalike;
  /// Whether it is text whose first lines end as on Windows.
  bool has_crlf = false;
  /// Of the first, the middle and the last bytes of the tokens.
  std::uint64_t digest = 0;
};

/// Tells the format from the content, and checks what a header says against the file's size.
/// `index` is the file beside it that may be a Megatron index, or null. With `expects_tokens`, a
/// file with no header is raw tokens even if it could be text.
TokenFormat detect_format(const Blob& file, const Blob* index, bool expects_tokens);

/// Widens `tokens.size()` tokens from `bytes`, which may be the start of the same memory.
void widen(const TokenFormat& format, const void* bytes, std::span<std::int64_t> tokens);

/// The element type and the count that a NumPy header's text gives. Throws its reason.
struct NumpyHeader {
  TokenFormat format;
  std::int64_t count = 1;
};
NumpyHeader parse_numpy_header(std::string_view text);

}  // namespace tandem::detail
