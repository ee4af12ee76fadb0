#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "hash.h"  // mix, combine and hash_bytes (FNV-1a), which `collectives` needs too

// Files and checkpoints store these hashes, so none of them may ever change.
namespace tandem::detail {

/// CRC-32C (Castagnoli).
std::uint32_t crc32c(std::string_view bytes);

/// XXH3 of 64 bits, in the digits that `xxhsum -H3` prints.
class Checksum {
 public:
  Checksum();
  ~Checksum();
  Checksum(const Checksum&) = delete;
  Checksum& operator=(const Checksum&) = delete;

  Checksum& add(std::string_view bytes);
  std::string digits() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tandem::detail
