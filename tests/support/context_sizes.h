#pragma once

#include <vector>

#include "support/job.h"

namespace tandem::test {

/// Those above 1 that divide the ranks; or on one rank, 1.
inline std::vector<int> context_sizes() {
  std::vector<int> sizes;
  for (int size = world().size() == 1 ? 1 : 2; size <= world().size(); ++size) {
    if (world().size() % size == 0) sizes.push_back(size);
  }
  return sizes;
}

}  // namespace tandem::test
