// What the decoder and a list of operations tell the planner of their units and of FP8.
#include "tandem/models/costs.h"

#include <gmock/gmock.h>

#include "cost/memory.h"
#include "models/cost_files.h"
#include "support/errors.h"
#include "tandem/models/model_source.h"

namespace tandem::test {
namespace {

using detail::cost::Job;
using detail::cost::Workload;
using models::EmbeddingUnits;

constexpr double kGibibyte = 1 << 30;

Job bf16_job(int ranks) { return {.ranks = ranks, .shard_size = ranks, .width = 2}; }

Workload untied_workload(const char* preset, const Job& job,
                         EmbeddingUnits units = EmbeddingUnits::kAuto) {
  auto config = models::find_model(preset).config;
  config.tie_word_embeddings = false;
  return models::decoder_costs(config, 2048, models::Layers::kFused, {}, units)
      .model->workload(job, true);
}

bool has_outer_units(const Workload& workload) {
  return workload.recomputable_units() == std::ssize(workload.units) - 2;
}

double gib_saved_by_units(const char* preset, const Job& job) {
  const auto bytes = [&](EmbeddingUnits units) {
    return step_memory(untied_workload(preset, job, units), job, {.cuda = true},
                       detail::cost::Purpose::kAdamW)
        .tensors();
  };
  return (bytes(EmbeddingUnits::kNever) - bytes(EmbeddingUnits::kAlways)) / kGibibyte;
}

TEST(DecoderCosts, TheEmbeddingAndHeadAreUnitsWhereThatSaves) {
  EXPECT_NEAR(gib_saved_by_units("llama3-8b", bf16_job(8)), 2.4, 0.1);
  EXPECT_TRUE(has_outer_units(untied_workload("llama3-8b", bf16_job(8))));
  EXPECT_NEAR(gib_saved_by_units("llama3-70b", bf16_job(256)), 9.6, 0.1);
  EXPECT_TRUE(has_outer_units(untied_workload("llama3-70b", bf16_job(256))));

  // Buffers of a head's size would outweigh the root's.
  auto many_buffers = bf16_job(8);
  many_buffers.weight_buffers = 8;
  EXPECT_LT(gib_saved_by_units("llama3-8b", many_buffers), 0);
  EXPECT_FALSE(has_outer_units(untied_workload("llama3-8b", many_buffers)));
}

// Two weight buffers of a head's size are as large as the root's, so the blocks' are what is saved.
TEST(DecoderCosts, ASmallModelKeepsThemInTheRootUnlessThatCosts256MiB) {
  auto job = bf16_job(8);
  EXPECT_GT(gib_saved_by_units("tiny", job), 0);
  EXPECT_FALSE(has_outer_units(untied_workload("tiny", job)));
  EXPECT_NEAR(gib_saved_by_units("llama3-1b", job), 0.68, 0.01);
  EXPECT_TRUE(has_outer_units(untied_workload("llama3-1b", job)));
  job.weight_buffers = 4;
  EXPECT_LT(gib_saved_by_units("llama3-1b", job), 0);
  EXPECT_FALSE(has_outer_units(untied_workload("llama3-1b", job)));
}

TEST(DecoderCosts, AJobOverridesTheChoiceUnlessTheWeightsAreTied) {
  auto job = bf16_job(8);
  job.embedding_units = true;
  EXPECT_TRUE(has_outer_units(untied_workload("tiny", job, EmbeddingUnits::kNever)));
  const auto tied = models::find_model("llama3-1b").config;
  EXPECT_FALSE(has_outer_units(models::decoder_costs(tied, 8).model->workload(job, true)));
  EXPECT_TRUE(refuses(
      [&] { models::decoder_costs(tied, 8, models::Layers::kFused, {}, EmbeddingUnits::kAlways); },
      {"--shard-embeddings is on", "also its head"}));
}

/// Of forward and backward.
detail::cost::Work whole_work(const Workload& workload) {
  const auto of = [](const detail::cost::Stage& stage) {
    return stage.training.forward.work + stage.training.backward.work;
  };
  auto sum = of(workload.before) + of(workload.after);
  for (const auto& call : workload.calls) sum = sum + of(call);
  return sum;
}

TEST(DecoderCosts, ByLayerEachUnitIsOneStageAndTheProductsStay) {
  auto job = bf16_job(8);
  job.micro_batches = 3;
  job.by_layer = true;
  const auto workload = untied_workload("tiny", job, EmbeddingUnits::kAlways);
  ASSERT_EQ(workload.calls.size(), 6);
  for (int unit = 0; unit < 6; ++unit) EXPECT_EQ(workload.calls[unit].unit, unit);
  const auto& head = workload.calls.back();
  EXPECT_EQ(head.recomputed.backward.work.flops, head.training.backward.work.flops);
  EXPECT_DOUBLE_EQ(whole_work(workload).flops, whole_work(untied_workload("tiny", job)).flops);
}

TEST(DecoderCosts, OnlyTheBlocksMatricesAreInFp8) {
  auto job = bf16_job(8);
  const double in_bf16 = whole_work(untied_workload("llama3-8b", job)).flops;
  job.fp8 = true;
  const auto workload = untied_workload("llama3-8b", job, EmbeddingUnits::kAlways);
  EXPECT_EQ(workload.fp8_layers.in_fp8, 32 * 7);
  const double matrices = 32.0 * 4096 * ((2 * 4096) + (2 * 1024) + (3 * 14336));
  const auto work = whole_work(workload);
  EXPECT_DOUBLE_EQ(work.fp8_flops, 6 * 2048 * matrices);
  EXPECT_DOUBLE_EQ(work.flops + work.fp8_flops, in_bf16);
  job.plain_layers = true;
  EXPECT_EQ(untied_workload("llama3-8b", job).fp8_layers.in_fp8, 0);
}

TEST(ListedCosts, FusedLayersInUnitsAllowFp8AndAUnitMayStayUnrecomputed) {
  const auto model = models::listed_model(R"({"format": "tandem-operations", "input_width": 64,
      "before": [{"op": "nn::linear", "outputs": 64}],
      "units": [{"repeat": 2, "operations": [
                    {"op": "nn::norm_linear", "outputs": 128},
                    {"op": "nn::swiglu_linear", "outputs": 64},
                    {"op": "nn::linear", "outputs": 64, "fp8": false},
                    {"op": "linear", "outputs": 64},
                    {"op": "nn::linear", "outputs": 64}]},
                {"recomputable": false, "operations": [{"op": "nn::DeferredLoss", "classes": 64}]}]})",
                                          16);
  const auto workload = model.workload({.width = 2, .fp8 = true, .fp8_min_width = 0}, true);
  EXPECT_EQ(workload.fp8_layers.in_fp8, 2 * 3);
  EXPECT_THAT(workload.units[1].in_fp8, testing::ElementsAre(1, 2, 5));
  EXPECT_EQ(workload.units.size(), 3);
  EXPECT_EQ(workload.recomputable_units(), 2);
}

}  // namespace
}  // namespace tandem::test
