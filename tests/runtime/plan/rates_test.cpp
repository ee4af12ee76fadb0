#include <gmock/gmock.h>

#include "cost.h"
#include "cost/gpus.h"

namespace tandem::test {
namespace {

using detail::peak_flops;

TEST(PeakFlops, GoesByTheWordsOfTheDeviceName) {
  EXPECT_EQ(peak_flops("NVIDIA A100-SXM4-80GB", true), 312e12);
  EXPECT_EQ(peak_flops("NVIDIA A100 80GB PCIe", false), 19.5e12);
  EXPECT_EQ(peak_flops("NVIDIA H100 80GB HBM3", true), 989e12);
  EXPECT_EQ(peak_flops("NVIDIA H100 PCIe", true), 756e12);
  EXPECT_EQ(peak_flops("NVIDIA H200 NVL", true), 835e12);
}

TEST(PeakFlops, IsUnknownForLookalikesAndPartsOfAGpu) {
  for (const char* name : {"NVIDIA RTX A1000", "NVIDIA GB200", "NVIDIA H20", "cpu", "",
                           "NVIDIA A100-SXM4-40GB MIG 1g.5gb"}) {
    EXPECT_EQ(peak_flops(name, true), std::nullopt) << name;
  }
}

TEST(FlopsPerToken, AreSixPerMatrixWeightAndTwelvePerPositionSeenAndChannel) {
  llama::Config config{10, 8, 20, 3, 4, 2, 2};
  const double weights = (3 * (64 + 32 + 32 + 64 + (3 * 160))) + 80;
  const auto expected = [&](double seen) { return (6 * weights) + (12 * 3 * 8 * seen); };
  EXPECT_DOUBLE_EQ(llama::flops_per_token(config, 4), expected((1 + 2 + 3 + 4) / 4.0));
  config.sliding_window = 2;
  EXPECT_DOUBLE_EQ(llama::flops_per_token(config, 4), expected((1 + 2 + 2 + 2) / 4.0));
}

}  // namespace
}  // namespace tandem::test
