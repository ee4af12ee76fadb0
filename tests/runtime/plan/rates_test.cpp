#include <gmock/gmock.h>

#include <iostream>

#include "cost/gpus.h"
#include "plan/plan.h"
#include "support/folder.h"
#include "tandem/models/costs.h"
#include "tandem/models/model_source.h"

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
  models::DecoderConfig config{10, 8, 20, 3, 4, 2, 2};
  const double weights = (3 * (64 + 32 + 32 + 64 + (3 * 160))) + 80;
  const auto expected = [&](double seen) { return (6 * weights) + (12 * 3 * 8 * seen); };
  EXPECT_DOUBLE_EQ(models::flops_per_token(config, 4), expected((1 + 2 + 3 + 4) / 4.0));
  config.sliding_window = 2;
  EXPECT_DOUBLE_EQ(models::flops_per_token(config, 4), expected((1 + 2 + 2 + 2) / 4.0));
}

// Steps that commit d3a99d2 took on one NVIDIA H200 (driver 580, torch 2.11.0+cu130, cuDNN 9.19),
// in bf16 with one micro-batch. Its fused layers ran libtorch's kernels. Each is the median of
// about 17 steps of a single run. The host's time for a launch was fitted to the last row, and the
// other kernels' rates come from traces of the two large models with fused layers.
class MeasuredOnAnH200 : public testing::Test {
 protected:
  MeasuredOnAnH200() {
    auto config = models::find_model("llama3-8b").config;
    config.num_hidden_layers = 8;
    config.vocab_size = 32064;
    quarter_8b = folder.write("quarter-8b.json", models::config_text(config));
  }

  static detail::cost::Plan predict(const std::string& model, std::int64_t sequences,
                                    std::int64_t seq_len, bool plain_layers) {
    return detail::cost::make_plan({.model = model,
                                    .seq_len = seq_len,
                                    .micro_batch = sequences,
                                    .plain_layers = plain_layers,
                                    .kernels = "libtorch",
                                    .gpu = "h200",
                                    .shard_embeddings = "off"});
  }

  Folder folder;
  std::string quarter_8b;
};

TEST_F(MeasuredOnAnH200, StepTimesArePredictedWithinTenPercent) {
  struct Row {
    std::string model;
    std::int64_t sequences;
    std::int64_t seq_len;
    bool plain_layers;
    double ms;
  };
  for (const auto& row : std::vector<Row>{{"llama3-1b", 4, 2048, false, 159.4},
                                          {"llama3-1b", 4, 2048, true, 154.3},
                                          {quarter_8b, 2, 4096, false, 205.4},
                                          {quarter_8b, 2, 4096, true, 201.5},
                                          {"135m", 16, 1024, false, 78.7},
                                          {"135m", 2, 512, false, 37.5}}) {
    const double ms =
        1000 * predict(row.model, row.sequences, row.seq_len, row.plain_layers).step.seconds;
    EXPECT_NEAR(ms, row.ms, 0.1 * row.ms);
    std::cout << "predicted " << ms << " ms where " << row.ms << " were measured\n";
  }
}

// That commit had buffers that one rank no longer needs, but the same with either kind of layers.
TEST_F(MeasuredOnAnH200, WhatPlainLayersAddToThePeakIsPredictedWithinFivePercent) {
  const auto added_mib = [](const std::string& model, std::int64_t sequences,
                            std::int64_t seq_len) {
    const auto peak = [&](bool plain_layers) {
      return predict(model, sequences, seq_len, plain_layers)
          .memory(detail::cost::Purpose::kAdamW)
          .tensors();
    };
    return (peak(true) - peak(false)) / (1 << 20);
  };
  EXPECT_NEAR(added_mib("llama3-1b", 4, 2048) / (44714 - 30108), 1, 0.05);
  EXPECT_NEAR(added_mib(quarter_8b, 2, 4096) / (48310 - 41528), 1, 0.05);
}

TEST(PlannedTime, OurKernelsAreNeverPredictedSlowerThanLibtorchs) {
  for (const char* model : {"135m", "llama3-8b"}) {
    const auto seconds = [&](const char* kernels) {
      return detail::cost::make_plan({.model = model,
                                      .seq_len = 2048,
                                      .micro_batch = 1,
                                      .kernels = kernels,
                                      .gpu = "h200"})
          .step.seconds;
    };
    EXPECT_LT(seconds("tandem"), seconds("libtorch")) << model;
  }
}

}  // namespace
}  // namespace tandem::test
