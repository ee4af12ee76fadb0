#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// Numbers in binary files.
namespace tandem::detail {

/// The little-endian number in `bytes`, of which there are at most eight.
constexpr std::uint64_t little_endian(std::string_view bytes) {
  std::uint64_t value = 0;
  for (auto i = bytes.size(); i > 0; --i)
    value = (value << 8) | static_cast<std::uint8_t>(bytes[i - 1]);
  return value;
}

/// Appends the low `count` bytes of `value`, the lowest first.
inline void append_little_endian(std::string& bytes, std::uint64_t value, int count = 8) {
  for (int i = 0; i < count; ++i) bytes += static_cast<char>(value >> (8 * i));
}

}  // namespace tandem::detail
