#pragma once

#include <cstdint>

namespace tandem::detail {

/// What a rank says about recomputing one call. Recomputation repeats the call's collectives, so if
/// it has any, the ranks decide together, by the bitwise or of their votes.
struct RecomputeVote {
  static constexpr std::uint8_t kWanted = 1;
  static constexpr std::uint8_t kImpossible = 2;

  RecomputeVote(bool is_wanted, bool is_possible)
      : flags(static_cast<std::uint8_t>((is_wanted ? kWanted : 0) |
                                        (is_possible ? 0 : kImpossible))) {}

  bool recomputes() const { return flags == kWanted; }

  std::uint8_t flags;
};

}  // namespace tandem::detail
