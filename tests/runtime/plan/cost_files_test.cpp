#include <gmock/gmock.h>

#include <string>

#include "cost/profile.h"
#include "plan/plan.h"
#include "support/errors.h"
#include "support/folder.h"
#include "tandem/models/costs.h"

namespace tandem::test {
namespace {

class CostsFile : public testing::Test {
 protected:
  detail::cost::Plan plan_of(const std::string& text,
                             tool::PlanRequest request = {.micro_batch = 1}) {
    request.model = folder.write("own.json", text);
    return detail::cost::make_plan(request);
  }
  static std::string list_with(const std::string& unit, const std::string& more = "") {
    return R"({"format": "tandem-operations", "input_width": 8, "units": [{"repeat": 3, "operations": [)" +
           unit + "]}]" + more + "}";
  }
  /// Of one unit, on 2 samples.
  static detail::cost::Profile one_call() {
    return {.measurement = {"NVIDIA H200", true, "bf16", 2},
            .units = {{.counts = {64}}},
            .calls = {{.unit = 0,
                       .has_backward = true,
                       .graph_bytes = 80000,
                       .forward = {1, 90000},
                       .backward = {2, -90000, {{15000, 5000}}}}}};
  }

  Folder folder;
};

TEST_F(CostsFile, TheDecodersOperationsInAListCostWhatTheDecoderDoes) {
  const tool::PlanRequest request{.seq_len = 512, .micro_batch = 4, .gpu = "h100"};
  const auto listed = plan_of(R"({"format": "tandem-operations",
      "before": [{"op": "nn::embedding", "vocabulary": 1000, "width": 256, "weight": "table"}],
      "units": [{"repeat": 6, "operations": [
        {"op": "nn::rms_norm", "as": "normed"},
        {"op": "nn::linear", "outputs": 256}, {"op": "nn::rotary", "as": "q"},
        {"op": "nn::linear", "of": "normed", "outputs": 128}, {"op": "nn::rotary", "as": "k"},
        {"op": "nn::linear", "of": "normed", "outputs": 128},
        {"op": "nn::attention", "of": ["q", "k", "previous"], "head_size": 64, "window": 100},
        {"op": "nn::linear", "outputs": 256},
        {"op": "add", "of": ["input", "previous"], "as": "stream"},
        {"op": "nn::norm_linear", "outputs": 1280},
        {"op": "nn::swiglu_linear", "outputs": 256},
        {"op": "add", "of": ["stream", "previous"]}]}],
      "after": [{"op": "nn::rms_norm"}, {"op": "nn::DeferredLoss", "classes": 1000, "weight": "table"}]})",
                              request);
  const auto decoder = plan_of(R"({"model_type": "mistral", "vocab_size": 1000, "hidden_size": 256,
      "intermediate_size": 640, "num_hidden_layers": 6, "num_attention_heads": 4,
      "num_key_value_heads": 2, "sliding_window": 100, "tie_word_embeddings": true})",
                               request);
  EXPECT_EQ(count_parameters(listed.workload), count_parameters(decoder.workload));
  EXPECT_DOUBLE_EQ(listed.model_flops, decoder.model_flops);
}

TEST_F(CostsFile, AListsEntriesMayBeFrozenOrHaveAdapters) {
  const auto plan = plan_of(list_with(R"({"op": "nn::rms_norm", "frozen": true},
      {"op": "nn::linear", "outputs": 32, "lora_rank": 2}, {"op": "nn::geglu_linear", "outputs": 8})"));
  EXPECT_THAT(plan.workload.units[0].stored_frozen, testing::ElementsAre(8, 32 * 8));
  EXPECT_THAT(plan.workload.units[0].counts, testing::ElementsAre(2 * 8, 32 * 2, 8 * 16));
}

TEST_F(CostsFile, OnlyTandemsLinearLayersInAListRunInFp8) {
  const auto plan = plan_of(list_with(R"({"op": "nn::linear", "outputs": 32},
      {"op": "nn::linear", "outputs": 64}, {"op": "linear", "outputs": 32},
      {"op": "nn::linear", "outputs": 32, "fp8": false}, {"op": "nn::linear", "outputs": 16},
      {"op": "linear", "outputs": 8})"),
                            {.micro_batch = 1, .dtype = "fp8", .fp8_min_width = 32});
  EXPECT_THAT(plan.workload.units[0].in_fp8, testing::ElementsAre(1));
  EXPECT_THAT(plan.workload.fp8_layers, testing::FieldsAre(3, 3, 3));
}

TEST_F(CostsFile, AProfileKeepsItsFrozenWeights) {
  auto profile = one_call();
  const auto weights = [&] {
    return plan_of(profile_text(profile)).memory(detail::cost::Purpose::kAdamW).weights;
  };
  const double without = weights();
  profile.units[0].stored_frozen = {640};
  EXPECT_EQ(weights() - without, 2 * 640);
  profile.measurement.dtype = "fp8";
  const double in_bf16 = weights();
  profile.units[0].frozen_in_fp8 = {0};
  EXPECT_EQ(weights() - in_bf16, 640);
}

TEST_F(CostsFile, AListTakesExpertsAndSplitSequences) {
  const auto text = list_with(R"({"op": "nn::experts", "experts": 6, "top_k": 2, "inner_width": 16},
      {"op": "nn::attention", "of": ["previous", "input", "input"], "head_size": 2})");
  const auto plan = plan_of(
      text, {.ranks = 4, .seq_len = 10, .micro_batch = 1, .expert_size = 2, .context_size = 4});
  EXPECT_EQ(count_parameters(plan.workload, &detail::cost::Weights::active),
            3 * ((6 * 8) + (2 * 3 * 16 * 8)));
  const auto& work = plan.workload.calls[0].training.forward.work;
  EXPECT_DOUBLE_EQ(work.grouped_flops, 2 * 3 * (2 * 3 * 16 * 8));
  EXPECT_EQ(work.in_context.bytes, 3 * 4 * 8 * 4);
  EXPECT_TRUE(refuses([&] { plan_of(text, {.ranks = 4, .expert_size = 4}); },
                      {"--expert-size is 4", "use 1 or 2"}));
  EXPECT_TRUE(refuses([&] { plan_of(text, {.ranks = 6, .context_size = 3}); },
                      {"--context-size is 3", "use 1 or 2"}));
}

TEST_F(CostsFile, AProfileKeepsItsExpertSizeAndMuonsMatrices) {
  auto profile = one_call();
  EXPECT_TRUE(refuses([&] { plan_of(profile_text(profile), {.optimizer = "muon"}); },
                      {"no trained matrix", "measure the step again"}));
  profile.measurement.expert_size = 2;
  profile.units[0] = {.counts = {1024}, .experts = {0}, .matrices = {{0, {{4, 12}, 16, 4}}}};
  const auto text = profile_text(profile);
  const auto plan = plan_of(text, {.ranks = 2, .optimizer = "muon"});
  EXPECT_EQ(plan.step.reduced, 0);
  EXPECT_EQ(plan.memory(detail::cost::Purpose::kMuon).optimizer, 4 * 512);
  EXPECT_TRUE(refuses([&] { plan_of(text, {.ranks = 4, .expert_size = 4}); }, {"--expert-size 4"}));
  EXPECT_TRUE(refuses([&] { plan_of(text, {.ranks = 2, .context_size = 2}); }, {"--context-size"}));
  EXPECT_TRUE(refuses([&] { plan_of(text, {.ranks = 3}); }, {"a multiple of 2"}));
  profile.units[0].matrices[0].copies = 5;
  EXPECT_TRUE(refuses([&] { plan_of(profile_text(profile), {.ranks = 2}); },
                      {"do not have 1024 elements"}));
}

TEST_F(CostsFile, ACustomOperationCostsWhatItsEntryStates) {
  const auto plan = plan_of(
      list_with(
          R"({"op": "custom", "parameters": 640, "flops": 50, "bytes_moved": 7, "bytes_saved": 900, "launches": 4})"),
      {.seq_len = 10, .micro_batch = 2});
  EXPECT_EQ(count_parameters(plan.workload), 3 * 640);
  EXPECT_EQ(plan.model_flops, 3 * 3 * 50 * 20);
  const auto& forward = plan.workload.calls[1].training.forward;
  EXPECT_EQ(forward.change.total(), 900 * 20);
  EXPECT_EQ(forward.work.traffic, 7 * 20);
  EXPECT_EQ(forward.work.launches, 4);
}

TEST_F(CostsFile, AMistakeInAListIsNamedWithItsPlace) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"op": "conv"})", "op is 'conv'; use one of add"},
      {R"({"op": "linear"})", "outputs is missing"},
      {R"({"op": "linear", "outputs": -1})", "outputs is -1"},
      {R"({"op": "relu", "outputs": 3})", "'outputs' is no setting here"},
      {R"({"op": "add"})", "takes 2 input(s), but has 1"},
      {R"({"op": "relu", "of": "x"})", "no earlier result is named 'x'"},
      {R"({"op": "relu", "as": 3})", "as is 3"},
      {R"({"op": "add", "of": ["input", "previous"]})", "widths are 8 and 5"},
      {R"({"op": "nn::swiglu"})", "must be even"},
      {R"({"op": "nn::attention", "of": ["input", "input", "input"], "head_size": 3})",
       "whole heads of 3"},
      {R"({"op": "linear", "outputs": 8, "weight": "w"})", "only the root's"},
      {R"({"op": "custom", "flops": "many"})", "flops is \"many\""},
      {"7", "no JSON object"}};
  for (const auto& each : cases) {
    const auto text = list_with(detail::concat(R"({"op": "linear", "outputs": 5}, )", each.first));
    EXPECT_TRUE(refuses([&] { plan_of(text); },
                        {"own.json", "entry 1 of units: operation 2", each.second}));
  }
  EXPECT_TRUE(
      refuses([&] { plan_of(list_with("", R"(, "head": [])")); }, {"'head' is no setting"}));
  EXPECT_TRUE(refuses([&] { plan_of(list_with("{")); }, {"own.json", "JSON is broken"}));
  EXPECT_TRUE(refuses([&] { plan_of(list_with(""), {.plain_layers = true}); }, {"--plain-layers"}));
  EXPECT_TRUE(refuses([&] { models::read_costs(folder.write("config.json", "{}")); },
                      {"config.json", "tandem-operations"}));
}

TEST_F(CostsFile, AModelWithoutUnitsIsPlannedToo) {
  const auto plan = plan_of(R"({"format": "tandem-operations", "input_width": 64, "units": [],
      "after": [{"op": "linear", "outputs": 64}]})",
                            {.ranks = 2, .micro_batch = 1});
  EXPECT_EQ(plan.step.reduced, 4 * 64 * 64 / 2);
}

TEST_F(CostsFile, AProfileKeepsItsGpuAndDtypeAndItsWeightGradientsDoNotGrowWithTheBatch) {
  const auto plan = plan_of(profile_text(one_call()), {.micro_batch = 20});
  EXPECT_EQ(plan.cluster.device, "h200");
  EXPECT_EQ(plan.request.dtype, "bf16");
  EXPECT_EQ(plan.memory(detail::cost::Purpose::kAdamW).activations, (10 * (90000 + 10000)) + 5000);
  EXPECT_NEAR(plan.step.seconds, 10 * 3, 0.01);
}

TEST_F(CostsFile, AProfileRefusesWhatItCannotTell) {
  const auto text = profile_text(one_call());
  const auto is_refused = [&](const tool::PlanRequest& request, const char* flag) {
    return refuses([&] { plan_of(text, request); }, {flag, "measured in bf16 on NVIDIA H200"});
  };
  EXPECT_TRUE(is_refused({.dtype = "fp32"}, "--dtype fp32"));
  EXPECT_TRUE(is_refused({.seq_len = 128}, "--seq-len"));
  EXPECT_TRUE(is_refused({.accumulate_by = "layer"}, "--accumulate-by"));
  EXPECT_TRUE(is_refused({.flops = 1e12}, "--flops"));
  EXPECT_TRUE(is_refused({.dtype = "fp8"}, "--dtype fp8"));
  EXPECT_TRUE(is_refused({.fp8_min_width = 64}, "--fp8-min-width"));
  EXPECT_TRUE(refuses([&] { plan_of(text, {.shard_embeddings = "on"}); }, {"--shard-embeddings"}));
  auto elsewhere = one_call();
  elsewhere.measurement.device = "NVIDIA L4";
  EXPECT_TRUE(refuses([&] { plan_of(profile_text(elsewhere)); }, {"NVIDIA L4", "nearest --gpu"}));
}

TEST_F(CostsFile, ADamagedProfileIsRefused) {
  const std::pair<std::string, std::string> cases[] = {
      {R"("version":1)", R"("version":2)"}, {R"("unit":0)", R"("unit":1)"},
      {R"("samples":2)", R"("samples":0)"}, {"[64]", "[-64]"},
      {"[64]", "[9000000000000000000]"},    {R"("dtype":"bf16")", R"("dtype":8)"},
      {R"("head")", R"("tail")"},           {"}\n", ""},
      {"[64]", R"([64],"in_fp8":[1])"}};
  for (const auto& [from, to] : cases) {
    auto text = profile_text(one_call());
    text.replace(text.find(from), from.size(), to);
    EXPECT_TRUE(refuses([&] { plan_of(text); }, {"own.json", "measure the step again"})) << to;
  }
}

}  // namespace
}  // namespace tandem::test
