#include "kernels/random_bits.h"

#include "hash.h"

namespace tandem::detail::kernels {

std::uint64_t mix_keys(std::uint64_t first, std::uint64_t second) { return combine(first, second); }

std::uint64_t key_of(std::string_view name) { return mix(hash_bytes(name)); }

RandomQuarters::RandomQuarters(const RandomBits& bits)
    : key(bits.tensor < 4 ? bits.key : mix_keys(bits.key, bits.tensor / 4)),
      first(bits.first),
      quarter(bits.tensor % 4) {}

}  // namespace tandem::detail::kernels
