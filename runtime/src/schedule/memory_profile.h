#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tandem::detail {

/// A step's memory with every unit recomputed, and what each call would add if it were not.
struct MemoryProfile {
  /// A call saves `saved` bytes during intervals [begin, end), from its end to its backward.
  struct Call {
    int unit;
    std::int64_t saved;
    std::size_t begin;
    std::size_t end;
  };

  /// The most bytes in each interval.
  std::vector<std::int64_t> peaks;
  std::vector<Call> calls;

  /// All `units` in greedy order: the next is the one whose recomputation lowers the peak most.
  std::vector<int> best_order(int units) const;
  /// The peak with the first 0, 1, ... of `order` recomputed.
  std::vector<std::int64_t> peaks_along(const std::vector<int>& order) const;
};

}  // namespace tandem::detail
