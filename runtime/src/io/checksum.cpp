#include "io/checksum.h"

#define XXH_INLINE_ALL
#define XXH_NO_INLINE_HINTS 1  // forced inlining does not compile under -Og
#include <xxhash.h>

#include <array>
#include <iomanip>

#include "tandem/error.h"

namespace tandem::detail {

std::uint32_t crc32c(std::string_view bytes) {
  static constexpr auto kTable = [] {
    std::array<std::uint32_t, 256> table{};
    for (std::uint32_t byte = 0; byte < table.size(); ++byte) {
      auto& entry = table[byte] = byte;
      for (int bit = 0; bit < 8; ++bit) entry = (entry >> 1) ^ ((entry & 1) * 0x82f63b78);
    }
    return table;
  }();
  std::uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) crc = kTable[(crc ^ byte) & 0xff] ^ (crc >> 8);
  return ~crc;
}

struct Checksum::State {
  XXH3_state_t hash{};
};

Checksum::Checksum() : state_(std::make_unique<State>()) { XXH3_64bits_reset(&state_->hash); }

Checksum::~Checksum() = default;

Checksum& Checksum::add(std::string_view bytes) {
  XXH3_64bits_update(&state_->hash, bytes.data(), bytes.size());
  return *this;
}

std::string Checksum::digits() const {
  return concat(std::hex, std::setfill('0'), std::setw(16), XXH3_64bits_digest(&state_->hash));
}

}  // namespace tandem::detail
