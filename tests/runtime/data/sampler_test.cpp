#include "data/sampler.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <numeric>

namespace tandem::test {
namespace {

using detail::permute;
using detail::Sampler;
using Indices = std::vector<std::int64_t>;

// The samples of each of the first steps, sorted, without filler.
std::vector<Indices> steps_of(Sampler sampler, int count) {
  std::vector<Indices> steps(count);
  for (sampler.rank = 0; sampler.rank < sampler.ranks; ++sampler.rank) {
    Sampler::Place place;
    for (auto& step : steps) {
      for (const auto start = place.step; place.step == start; place = sampler.next(place)) {
        for (std::int64_t row = 0; row < sampler.rows(place); ++row) {
          if (const auto pick = sampler.pick(place, row); !pick.filler) step.push_back(pick.index);
        }
      }
      std::ranges::sort(step);
    }
  }
  return steps;
}

TEST(Permute, IsAPermutationOfAnySize) {
  for (const std::int64_t size : {1, 2, 3, 63, 64, 65, 101, 4097}) {
    Indices expected(size);
    std::iota(expected.begin(), expected.end(), 0);
    Indices seen;
    for (const auto index : expected) seen.push_back(permute(index, size, 7));
    std::ranges::sort(seen);
    EXPECT_EQ(seen, expected);
  }
}

TEST(Permute, SpreadsEvenlyAndReachesBeyond32Bits) {
  std::array<int, 10> first{};
  for (std::uint64_t key = 0; key < 10'000; ++key) ++first.at(permute(0, 10, key * 1'000'003));
  EXPECT_THAT(first, testing::Each(testing::AllOf(testing::Gt(850), testing::Lt(1150))));
  EXPECT_GT(permute(1, std::int64_t{1} << 50, 3), std::int64_t{1} << 32);
}

TEST(Sampler, EachEndOfAnEpochDoesWhatItSays) {
  const auto first_steps = [](LastBatch last) {
    return steps_of({7, 3, 1, false, 0, last, 0, 3}, 4);
  };
  EXPECT_EQ(first_steps(LastBatch::kDrop),
            (std::vector<Indices>{{0, 1, 2}, {3, 4, 5}, {0, 1, 2}, {3, 4, 5}}));
  EXPECT_EQ(first_steps(LastBatch::kFill),
            (std::vector<Indices>{{0, 1, 2}, {3, 4, 5}, {6}, {0, 1, 2}}));
  EXPECT_EQ(first_steps(LastBatch::kWrap),
            (std::vector<Indices>{{0, 1, 2}, {3, 4, 5}, {0, 1, 6}, {2, 3, 4}}));
}

TEST(Sampler, StepsDoNotDependOnRanksOrMicroBatches) {
  for (const auto last : {LastBatch::kDrop, LastBatch::kFill, LastBatch::kWrap}) {
    const auto expected = steps_of({101, 12, 12, true, 5, last, 0, 1}, 30);
    EXPECT_NE(expected, steps_of({101, 12, 12, true, 6, last, 0, 1}, 30));
    for (const int ranks : {1, 2, 3, 4}) {
      for (const int micro : {1, 2, 3})
        EXPECT_EQ(steps_of({101, 12, micro, true, 5, last, 0, ranks}, 30), expected);
    }
  }
}

}  // namespace
}  // namespace tandem::test
