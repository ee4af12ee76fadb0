#pragma once

#include <cstddef>
#include <optional>
#include <vector>

namespace tandem::detail {

/// Predicts which units are called next, for prefetching: by the previous pass, and in the first
/// pass by the units' numbers.
class CallOrder {
 public:
  /// In a `cyclic` order a pass ends when its first unit is called again.
  CallOrder(int units, bool cyclic);

  void observe(int unit);
  void end_pass();
  /// Up to `count` different units, the next first. Never the unit just observed.
  std::vector<int> upcoming(int count) const;

 private:
  int units_;
  bool cyclic_;
  std::vector<int> expected_;
  std::vector<int> seen_;
  /// The place in `expected_` of the next call; none after a unit that is not in it.
  std::optional<std::size_t> cursor_ = 0;
};

}  // namespace tandem::detail
