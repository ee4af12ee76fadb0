#include "data/packing.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <set>
#include <span>
#include <utility>

namespace tandem::test {
namespace {

using detail::pack_rows;
using detail::PackedRow;
using detail::PackingRule;
using RowLengths = std::vector<std::int64_t>;

RowLengths tokens_by_row(const RowLengths& lengths, const PackingRule& rule) {
  RowLengths tokens;
  for (const auto& row : pack_rows(lengths, rule)) tokens.push_back(row.tokens);
  return tokens;
}

TEST(PackRows, PlacesEachSampleOnceWithinTheMemoryAndMicroBatchesOfPadding) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the cases are to repeat
  const auto draw = [&](std::int64_t least, std::int64_t most) {
    return std::uniform_int_distribution(least, most)(random);
  };
  for (int trial = 0; trial < 2000; ++trial) {
    const PackingRule rule{.ranks = static_cast<int>(draw(1, 7)),
                           .micro_batch = draw(1, 5),
                           .limit = draw(1, 700),
                           .keeps_micro_batches = trial % 4 == 0};
    RowLengths lengths(draw(1, 90));
    const auto shortest = trial % 2 == 0 ? 0 : draw(0, rule.limit);
    for (auto& length : lengths) length = draw(shortest, rule.limit);

    const auto rows = pack_rows(lengths, rule);
    const auto at_once = rule.micro_batch * rule.ranks;
    const auto padded = (std::ssize(lengths) + at_once - 1) / at_once * rule.ranks;
    ASSERT_EQ(rows.size() % rule.ranks, 0);
    ASSERT_LE(std::ssize(rows), padded);
    ASSERT_TRUE(std::ssize(rows) == padded || !rule.keeps_micro_batches);
    RowLengths placed(lengths.size(), -1);
    for (const auto& row : rows) {
      std::int64_t end = 0;
      for (const auto& part : row.parts) {
        ASSERT_EQ(std::exchange(placed[part.sample], part.length), -1);
        ASSERT_EQ(std::exchange(end, end + part.length), part.start);
      }
      ASSERT_EQ(row.tokens, end);
      ASSERT_GE(row.length, std::max<std::int64_t>(1, end));
      ASSERT_LE(row.length, rule.micro_batch * rule.limit);
      ASSERT_LE(row.length - end, end > 0 ? end / 32 : 8);
    }
    ASSERT_EQ(placed, lengths);
  }
}

TEST(PackRows, SharesByLengthAndNotByCount) {
  EXPECT_EQ(tokens_by_row({10, 10, 60, 10, 20, 10}, {.ranks = 2, .micro_batch = 3, .limit = 60}),
            (RowLengths{60, 60}));
  EXPECT_EQ(tokens_by_row({5}, {.ranks = 3, .micro_batch = 1, .limit = 9}), (RowLengths{5, 0, 0}));
  // Like rows run at the same time, and the ranks take turns at the longer one.
  EXPECT_EQ(tokens_by_row({6, 9, 7, 10}, {.ranks = 2, .micro_batch = 1, .limit = 10}),
            (RowLengths{10, 9, 6, 7}));
}

TEST(PackRows, KeepsRanksBusyOnLengthsWithALongTail) {
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed)
  std::lognormal_distribution<double> tail(6, 0.8);
  const PackingRule rule{.ranks = 8, .micro_batch = 2, .limit = 2048};
  double real = 0;
  double elapsed = 0;
  std::set<std::int64_t> sizes;
  for (int step = 0; step < 200; ++step) {
    RowLengths lengths(128);
    for (auto& length : lengths)
      length = std::min<std::int64_t>(std::llround(tail(random)), rule.limit);
    const auto rows = pack_rows(lengths, rule);
    EXPECT_LE(rows.size(), 3 * 8) << "with padding there are 8 micro-batches";
    for (std::size_t first = 0; first < rows.size(); first += 8) {
      const auto together = std::span(rows).subspan(first, 8);
      elapsed += 8 * static_cast<double>(std::ranges::max(together, {}, &PackedRow::length).length);
    }
    for (const auto& row : rows) {
      real += static_cast<double>(row.tokens);
      sizes.insert(row.length);
      EXPECT_EQ(row.length % 8, 0);
    }
  }
  EXPECT_GT(real / elapsed, 0.97);
  EXPECT_LE(sizes.size(), 33);
}

}  // namespace
}  // namespace tandem::test
