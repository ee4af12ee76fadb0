#include "io/checksum.h"

#define XXH_INLINE_ALL
#define XXH_NO_INLINE_HINTS 1  // forced inlining does not compile under -Og
#include <xxhash.h>

#include <iomanip>

#include "tandem/error.h"

namespace tandem::detail {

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
