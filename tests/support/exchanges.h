#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "io/divisors.h"
#include "support/job.h"
#include "support/net.h"
#include "tandem/group.h"

namespace tandem::test {

/// Every way to divide the world into groups.
inline std::vector<ProcessGroup> all_groups() {
  std::vector<ProcessGroup> groups;
  for (const int stride : detail::divisors_of(world().size())) {
    for (const int size : detail::divisors_of(world().size() / stride))
      groups.emplace_back(world(), size, stride);
  }
  return groups;
}

/// `function` of `x`, row by row, computed by members of `group`: one row by the first, and the
/// rest by the last. So some compute none.
inline Tensor compute_elsewhere(const ProcessGroup& group, const Tensor& x,
                                const std::function<Tensor(const Tensor&)>& function) {
  std::vector<std::int64_t> rows(group.size());
  rows.front() += 1;
  rows.back() += x.size(0) - 1;
  const auto arrived = all_to_all(group, x, rows);
  return all_to_all(group, function(arrived.tensor), arrived.receive_rows).tensor;
}

}  // namespace tandem::test
