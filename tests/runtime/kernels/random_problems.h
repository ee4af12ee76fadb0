#pragma once

#include <gtest/gtest.h>

#include <random>

#include "kernels/trials.h"
#include "support/job.h"
#include "tandem/collectives.h"

namespace tandem::test {

/// Checks each kernel in each dtype against libtorch. Sizes cluster at the edges of vectors, warps,
/// blocks and chunks.
inline void check_random_problems(unsigned seed, int count) {
  std::mt19937 random(seed);
  const auto pick = [&](const std::vector<std::int64_t>& values) {
    return values[random() % values.size()];
  };
  for (int i = 0; i < count; ++i) {
    const auto width =
        pick({4, 8, 24, 128, 256, 1024, 2048, 4096, 8192}) + pick({-1, 0, 0, 0, 1, 8});
    const detail::kernels::Problem problem{.rows = pick({1, 2, 5, width < 500 ? 70 : 3}),
                                           .width = width,
                                           .variant = static_cast<int>(random() % 4),
                                           .offset = pick({0, 0, 0, 1, 4})};
    for (const auto dtype : {at::kFloat, at::kBFloat16, at::kHalf}) {
      for (const auto& operation : detail::kernels::operations()) {
        if (!operation.takes(device(world()), dtype) ||
            (dtype == at::kBFloat16 && !world().has_fast_bf16()))
          continue;
        EXPECT_NO_THROW(operation.check(problem, device(world()), dtype)) << operation.name;
      }
    }
  }
}

}  // namespace tandem::test
