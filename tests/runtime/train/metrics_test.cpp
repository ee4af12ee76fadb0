#include "tandem/metrics.h"

#include <gmock/gmock.h>
#include <torch/types.h>

#include <cmath>
#include <variant>

#include "support/errors.h"
#include "support/job.h"
#include "tandem/collectives.h"
#include "tandem/train/loss.h"
#include "tandem/train/meter.h"

namespace tandem::test {
namespace {

TEST(AllGather, StacksTensorsOfAnyDtypeAndLayoutByRank) {
  for (const auto dtype : {torch::kBool, torch::kLong, torch::kBFloat16, torch::kDouble}) {
    const auto of_rank = [&](int rank) {
      return (torch::arange(15).view({3, 5}) % (rank + 2)).to(dtype).t();
    };
    const auto all = all_gather(world(), of_rank(world().rank()));
    ASSERT_THAT(all.sizes().vec(), testing::ElementsAre(world().size(), 5, 3));
    EXPECT_EQ(all.scalar_type(), dtype);
    for (int rank = 0; rank < world().size(); ++rank) EXPECT_TRUE(all[rank].equal(of_rank(rank)));
  }
}

TEST(AllGather, TakesNumbersAndEmptyTensorsAndLeavesTheGraphBehind) {
  const auto own = torch::full({}, world().rank(), torch::kFloat).requires_grad_();
  const auto ranks = all_gather(world(), own);
  EXPECT_TRUE(ranks.equal(torch::arange(world().size(), torch::kFloat)));
  EXPECT_FALSE(ranks.requires_grad());
  EXPECT_THAT(all_gather(world(), torch::empty({0, 2})).sizes().vec(),
              testing::ElementsAre(world().size(), 0, 2));
}

TEST(AllGather, RefusesShapesThatDifferBetweenRanks) {
  EXPECT_TRUE(refuses([] { all_gather(world(), {}); }, {"[all_gather]", "undefined"}));
  if (world().size() == 1) return;
  EXPECT_TRUE(refuses([] { all_gather(world(), torch::ones({is_last_rank() ? 3 : 2})); },
                      {"[all_gather]", "[2]", "[3]"}));
}

TEST(SumMetrics, SumsValuesOfAnyDtypeInDoublePrecision) {
  constexpr std::int64_t kLarge = (std::int64_t{1} << 40) + 1;
  const double ranks = world().size();
  const auto sums =
      sum_metrics(world(), {{"rank", torch::full({1}, world().rank(), device(world()))},
                            {"large", torch::full({}, kLarge, torch::kLong)},
                            {"last", torch::full({}, is_last_rank(), torch::kBool)}});
  EXPECT_EQ(sums["rank"], ranks * (ranks - 1) / 2);
  EXPECT_EQ(sums["large"], ranks * kLarge);
  EXPECT_EQ(sums["last"], 1);
  EXPECT_TRUE(refuses([&] { sums["first"]; }, {"'first'", "rank, large, last"}));
}

TEST(SumMetrics, RefusesWhatIsNoNumberAndNamesThatRepeatOrDiffer) {
  const auto one = torch::ones({});
  EXPECT_TRUE(refuses([] { sum_metrics(world(), {{"a", torch::ones({2})}}); }, {"'a' is not one"}));
  EXPECT_TRUE(refuses([&] { sum_metrics(world(), {{"a", one}, {"a", one}}); }, {"twice"}));
  if (world().size() == 1) return;
  EXPECT_TRUE(refuses([&] { sum_metrics(world(), {{is_last_rank() ? "b" : "a", one}}); },
                      {"rank 0 has the metrics a", "the metrics b"}));
}

TEST(Meter, GivesWeightedMeansAndCountsAndThenStartsAnew) {
  train::Meter meter(world());
  const auto number = [](double value) { return torch::full({}, value); };
  meter.add_mean("mean", number(6), number(3));
  meter.add_count("count", number(2));
  meter.add_mean("mean", number(10), number(1));
  EXPECT_TRUE(refuses([&] { meter.add_count("mean", number(1)); }, {"both a mean and a count"}));
  EXPECT_EQ(meter.take()(),
            (train::Metrics{{"mean", 4.0}, {"count", std::int64_t{2} * world().size()}}));
  EXPECT_TRUE(meter.take()().empty());
}

TEST(SummedLoss, LeavesOutSamplesOfWeightZeroAndWhatAMaskHides) {
  const auto samples = torch::tensor({1.0F, 0.0F, 1.0F});
  const auto values = torch::arange(6, torch::kFloat).view({3, 2});
  const auto plain = train::summed(values, samples);
  EXPECT_EQ(plain.value.item<double>(), 0 + 1 + 4 + 5);
  EXPECT_EQ(plain.weight.item<double>(), 4);
  const auto masked = train::summed({values.masked_fill(values == 1, NAN), values != 1}, samples);
  EXPECT_EQ(masked.value.item<double>(), 0 + 4 + 5);
  EXPECT_EQ(masked.weight.item<double>(), 3);
  EXPECT_EQ(train::summed({values.sum(), samples.sum()}, samples).value.item<double>(), 15);
}

TEST(SummedLoss, RefusesAMeanAndShapesThatAreNotBySample) {
  const auto samples = torch::ones({3});
  EXPECT_TRUE(refuses([&] { train::summed(samples.mean(), samples); }, {"losses of each sample"}));
  EXPECT_TRUE(refuses([&] { train::summed(torch::ones({6}), samples); }, {"[6]", "3 samples"}));
  EXPECT_TRUE(refuses([&] { train::summed({torch::ones({3, 3}), samples}, samples); },
                      {"[3, 3]", "their weights [3]"}));
}

}  // namespace
}  // namespace tandem::test
