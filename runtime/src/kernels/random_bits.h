#pragma once

#include <cstdint>

#include "kernels/table.h"

// The bits of stochastic rounding. Element i has the i-th number that SplitMix64 gives from a key,
// which is mix(key + i * kKeyStep), and four tensors share that number: each takes 16 of its bits,
// from the lowest up. They are added to the 16 bits that bf16 drops.
//
// A resumed run goes on with these bits, so they must not change.
namespace tandem::detail::kernels {

inline constexpr std::uint64_t kKeyStep = 0x9e3779b97f4a7c15;

struct RandomQuarters {
  explicit RandomQuarters(const RandomBits& bits);

  std::uint64_t key;
  std::int64_t first;
  int quarter;
};

}  // namespace tandem::detail::kernels
