// Models other than the decoder: planned from a list of their operations or from one measured step,
// and out of memory.
#include <torch/nn/modules/normalization.h>
#include <torch/utils.h>

#include <iostream>
#include <optional>
#include <vector>

#include "plan/plan.h"
#include "runtime/plan/measuring.h"
#include "support/errors.h"
#include "support/folder.h"
#include "support/job.h"
#include "tandem/metrics.h"
#include "tandem/models.h"
#include "tandem/nn.h"
#include "tandem/optim.h"
#include "tandem/planning.h"

namespace tandem::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Optional;

constexpr std::int64_t kRows = 32, kFeatures = 20, kWidth = 64, kClasses = 300, kBlocks = 4;

// Of libtorch's layers and ours.
struct OwnBlock : torch::nn::Module {
  at::Tensor forward(const at::Tensor& x) {
    const auto heads = [](const at::Tensor& y) {
      return y.unflatten(-1, {-1, 16}).transpose(1, 2);
    };
    const auto normed = first_norm(x);
    const auto q = query(normed), k = key(normed), v = value(normed);
    const auto mixed = nn::attention(heads(q), heads(k), heads(v), {.causal = false});
    const auto stream = x + output(mixed.transpose(1, 2).flatten(2));
    return stream + down(torch::gelu(up(second_norm(stream))));
  }

  torch::nn::LayerNorm first_norm =
      register_module("first_norm", torch::nn::LayerNorm(torch::nn::LayerNormOptions({kWidth})));
  torch::nn::Linear query = register_module("query", torch::nn::Linear(kWidth, kWidth));
  torch::nn::Linear key = register_module("key", torch::nn::Linear(kWidth, kWidth));
  torch::nn::Linear value = register_module("value", torch::nn::Linear(kWidth, kWidth));
  nn::Linear output = register_module("output", nn::Linear(kWidth, kWidth));
  nn::RMSNorm second_norm = register_module("second_norm", nn::RMSNorm(kWidth));
  torch::nn::Linear up = register_module("up", torch::nn::Linear(kWidth, 4 * kWidth));
  torch::nn::Linear down = register_module("down", torch::nn::Linear(4 * kWidth, kWidth));
};

constexpr const char* kOwnOperations = R"({
  "format": "tandem-operations",
  "input_width": 20,
  "before": [{"op": "linear", "outputs": 64, "bias": true}],
  "units": [{"repeat": 4, "operations": [
    {"op": "layer_norm", "as": "normed"},
    {"op": "linear", "of": "normed", "outputs": 64, "bias": true, "as": "q"},
    {"op": "linear", "of": "normed", "outputs": 64, "bias": true, "as": "k"},
    {"op": "linear", "of": "normed", "outputs": 64, "bias": true, "as": "v"},
    {"op": "nn::attention", "of": ["q", "k", "v"], "head_size": 16, "causal": false},
    {"op": "nn::linear", "outputs": 64, "bias": true},
    {"op": "add", "of": ["input", "previous"], "as": "stream"},
    {"op": "nn::rms_norm"},
    {"op": "linear", "outputs": 256, "bias": true},
    {"op": "gelu"},
    {"op": "linear", "outputs": 64, "bias": true},
    {"op": "add", "of": ["stream", "previous"]}]}],
  "after": [{"op": "linear", "outputs": 300, "bias": true}, {"op": "cross_entropy"}]
})";

struct OwnJob {
  explicit OwnJob(const tool::PlanRequest& request) : engine(world(), options_for(request)) {
    torch::manual_seed(0);
    stem = model.register_module("stem", torch::nn::Linear(kFeatures, kWidth));
    for (int i = 0; i < kBlocks; ++i) {
      blocks.push_back(
          engine.shard(std::make_shared<OwnBlock>(), {.recompute = i < request.recompute}));
      model.register_module(std::to_string(i), blocks.back());
    }
    head = model.register_module("head", torch::nn::Linear(kWidth, kClasses));
    engine.attach(model);
    optimizer.emplace(engine.parameters());
  }

  void accumulate(std::int64_t samples) {
    const auto loss = [&] {
      auto x = stem(torch::randn({samples, kRows, kFeatures}, engine.compute_dtype()));
      for (const auto& block : blocks) x = block(x);
      const auto scores = head(x).flatten(0, 1).log_softmax(-1, at::kFloat);
      return torch::nll_loss(scores, torch::zeros({samples * kRows}, at::kLong));
    }();
    engine.backward(loss);
  }
  void step(std::int64_t samples) {
    accumulate(samples);
    if (optimizer) engine.step(*optimizer);
  }

  Engine engine;
  torch::nn::Module model;
  torch::nn::Linear stem{nullptr}, head{nullptr};
  std::vector<Sharded<OwnBlock>> blocks;
  std::optional<AdamW> optimizer;
};

void expect_its_peak(tool::PlanRequest request, const std::string& file) {
  request.model = file;
  request.ranks = world().size();
  const auto plan = detail::cost::make_plan(request);
  const double measured = peak_of([&] {
    OwnJob job(request);
    for (int step = 0; step < 2; ++step) job.step(request.micro_batch);
  });
  const double error = (plan.memory(detail::cost::Purpose::kAdamW).tensors() / measured) - 1;
  const auto text =
      detail::concat(request.micro_batch, " samples in ", request.dtype, ", recompute ",
                     request.recompute, ", shard size ", request.shard_size);
  EXPECT_NEAR(error, 0, kTolerance) << text;
  if (world().rank() == 0) std::cout << text << ": off by " << 100 * error << "%\n";
}

TEST_F(PlannedMemory, OfAListOfOperationsIsWithinFivePercent) {
  const Folder folder;
  const auto file = folder.write("own.json", kOwnOperations);
  expect_its_peak({.seq_len = kRows, .micro_batch = 1, .dtype = "fp32"}, file);
  expect_its_peak({.seq_len = kRows, .micro_batch = 24, .dtype = "fp32"}, file);
  expect_its_peak({.seq_len = kRows, .micro_batch = 24, .dtype = "fp32", .recompute = 4}, file);
  expect_its_peak(
      {.seq_len = kRows, .micro_batch = 12, .dtype = "bf16", .recompute = 2, .shard_size = 1},
      file);
}

// A shard group of one rank is planned from a step on all, and the other way round.
TEST_F(PlannedMemory, OfAMeasuredStepScalesToOtherRanksBatchesAndRecomputation) {
  const Folder folder;
  const auto file = folder.path() / "profiles/own.json";
  for (const bool recomputes : {false, true}) {
    {
      OwnJob job({.recompute = recomputes ? 4 : 0, .shard_size = recomputes ? 1 : 0});
      job.step(4);
      const StepProfile profile(job.engine, 4);
      job.step(4);
      profile.write(file);
    }
    expect_its_peak({.micro_batch = 4}, file);
    expect_its_peak({.micro_batch = 1, .recompute = 4}, file);
    expect_its_peak({.micro_batch = 24, .shard_size = 1}, file);
    expect_its_peak({.micro_batch = 24, .recompute = 2}, file);
    expect_its_peak({.micro_batch = 24, .recompute = 4}, file);
  }
}

TEST_F(PlannedMemory, OfAnOwnModelHoldsWithASmallerState) {
  const Folder folder;
  const auto profiled = folder.path() / "profile.json";
  {
    OwnJob job({.dtype = "bf16"});
    job.step(1);
    const StepProfile profile(job.engine, 1);
    job.step(1);
    profile.write(profiled);
  }
  expect_its_peak({.micro_batch = 1, .dtype = "bf16", .offload = "optimizer"}, profiled);
  expect_its_peak({.micro_batch = 1, .dtype = "bf16", .state_dtype = "bf16"}, profiled);
  expect_its_peak({.seq_len = kRows,
                   .micro_batch = 1,
                   .dtype = "fp32",
                   .offload = "optimizer",
                   .state_dtype = "bf16"},
                  folder.write("own.json", kOwnOperations));
}

TEST_F(PlannedMemory, OfAMeasuredStepKnowsFp8MatricesAndUnitsThatAreNeverRecomputed) {
  const Folder folder;
  const models::DecoderConfig config{256, 64, 160, 3, 4, 2, 16};
  tool::PlanRequest described{.model = folder.write("model.json", models::config_text(config)),
                              .ranks = world().size(),
                              .seq_len = 32,
                              .micro_batch = 4,
                              .dtype = "fp8",
                              .recompute = 2,
                              .fp8_min_width = 0,
                              .shard_embeddings = "on"};
  const std::string file = folder.path() / "profile.json";
  {
    Engine engine(world(), options_for(described));
    auto model =
        models::build_decoder(engine, config, {.embedding_units = models::EmbeddingUnits::kAlways});
    const auto tokens = torch::zeros({4, 32}, at::kLong);
    const StepProfile profile(engine, 4);
    models::accumulate(engine, model, {{tokens, tokens, torch::ones({4})}});
    profile.write(file);
  }
  const auto expected = detail::cost::make_plan(described);
  const auto measured =
      detail::cost::make_plan({.model = file, .ranks = world().size(), .recompute = 2});
  EXPECT_EQ(measured.request.dtype, "fp8");
  EXPECT_EQ(measured.workload.units.size(), 5);
  EXPECT_EQ(measured.workload.recomputable_units(), 3);
  EXPECT_EQ(measured.step.gathered, expected.step.gathered);
  const auto peak = [](const auto& plan) {
    return plan.memory(detail::cost::Purpose::kAdamW).tensors();
  };
  EXPECT_NEAR(peak(measured) / peak(expected), 1, kTolerance);
}

TEST(MeasuredStep, HasTimesThatGrowWithTheBatchAndWithRecomputation) {
  const Folder folder;
  const std::string file = folder.path() / "own.json";
  OwnJob job({});
  const StepProfile profile(job.engine, 2);
  job.step(2);
  job.step(1);  // only the first backward counts
  profile.write(file);
  const auto plan = [&](std::int64_t samples, int recompute) {
    return detail::cost::make_plan({.model = file, .micro_batch = samples, .recompute = recompute});
  };
  const auto measured = plan(0, 0);
  EXPECT_EQ(measured.job.micro_batch, 2);
  EXPECT_EQ(std::ssize(measured.workload.calls), kBlocks);
  EXPECT_GT(measured.step.seconds, 0);
  EXPECT_NEAR(plan(6, 0).step.seconds / measured.step.seconds, 3, 1e-9);
  EXPECT_GT(plan(2, 4).step.seconds, measured.step.seconds);
}

TEST(MeasuredStep, RefusesMisuseAndReplacesNoOtherFile) {
  const Folder folder;
  OwnJob job({});
  EXPECT_TRUE(refuses([&] { StepProfile(job.engine, 0); }, {"samples is 0"}));
  const StepProfile profile(job.engine, 1);
  EXPECT_TRUE(refuses([&] { StepProfile(job.engine, 1); }, {"already"}));
  EXPECT_TRUE(
      refuses([&] { profile.write(folder.path() / "early.json"); }, {"engine.backward first"}));
  job.step(1);
  const auto other = folder.write("config.json", "{}");
  EXPECT_TRUE(refuses([&] { profile.write(other); }, {"config.json", "earlier profile"}));
}

std::exception_ptr error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (...) {
    return std::current_exception();
  }
  return nullptr;
}

// More than any host's address space.
void allocate_too_much() { torch::empty({std::int64_t{1} << 58}); }

TEST(OutOfMemory, IsRecognisedInsideOtherErrorsAndNothingElseIs) {
  const auto explain = [](const std::function<void()>& action) {
    return explain_out_of_memory(error_of(action), world(), {});
  };
  EXPECT_THAT(explain(allocate_too_much),
              Optional(AllOf(HasSubstr("allocate memory"), HasSubstr("still being built"),
                             testing::Not(HasSubstr("frame #")))));
  EXPECT_THAT(explain([] {
                try {
                  C10_THROW_ERROR(OutOfMemoryError, "CUDA out of memory");
                } catch (...) {
                  std::throw_with_nested(Error("[forward] in unit 'a'"));
                }
              }),
              Optional(testing::StartsWith("[forward] in unit 'a'\n")));
  EXPECT_NE(explain([] { throw Error("CUBLAS_STATUS_ALLOC_FAILED in cublasCreate"); }),
            std::nullopt);
  EXPECT_EQ(explain([] { throw Error("the memory of a goldfish"); }), std::nullopt);
  EXPECT_EQ(
      explain([] { throw Error("[offload] too little host memory: CUDA error: out of memory"); }),
      std::nullopt);
  EXPECT_EQ(explain([] {}), std::nullopt);
}

TEST(OutOfMemory, OfAnUnknownModelTellsWhatTheEngineHoldsAndWhatToTry) {
  const OwnJob job({});
  EXPECT_THAT(
      explain_out_of_memory(error_of(allocate_too_much), world(), {.micro_batch = 8}, &job.engine),
      Optional(AllOf(HasSubstr("optimizer state"), HasSubstr("--recompute all or --micro-batch 4"),
                     HasSubstr("--state-dtype bf16 (changes the arithmetic)"),
                     HasSubstr("--profile FILE"))));
}

// All ranks must have the same budget.
double highest_peak_of(const std::function<void()>& run) {
  return max_over_ranks(world(), {peak_of(run)}).front();
}

TEST_F(PlannedMemory, ABudgetThatTheStateExceedsIsMetWithTheOffloadingThatIsNamed) {
  const models::DecoderConfig config{256, 128, 352, 24, 4, 2, 32};
  RunSettings settings{.micro_batch = 1, .costs = models::decoder_costs(config, 8)};
  const auto first_step = [&] {
    Engine engine(world(), settings.engine);
    auto model = models::build_decoder(engine, config);
    AdamW optimizer(engine.parameters());
    const auto tokens = torch::zeros({1, 8}, at::kLong);
    models::accumulate(engine, model, {{tokens, tokens, torch::ones({1})}});
    engine.step(optimizer);
  };
  settings.engine.memory_budget = std::llround(0.8 * highest_peak_of(first_step));
  const auto text = explain_out_of_memory(error_of(first_step), world(), settings).value_or("");
  ASSERT_THAT(text, AllOf(HasSubstr("cannot be met"), HasSubstr("\n  --offload optimizer  ("),
                          HasSubstr(" of host memory"), HasSubstr("\n  --state-dtype bf16  ("),
                          HasSubstr("changes the arithmetic")));
  settings.engine.offload = Offload::kOptimizer;
  EXPECT_NO_THROW(first_step()) << text;
}

TEST_F(PlannedMemory, ABudgetThatTheRootExceedsIsMetWithTheEmbeddingUnitsThatAreNamed) {
  const models::DecoderConfig config{2048, 128, 352, 2, 4, 2, 32};
  // With a bf16 state even a single rank has gradient buffers, which the units share.
  RunSettings settings{.engine = {.compute_dtype = at::kBFloat16, .state_dtype = at::kBFloat16},
                       .micro_batch = 1};
  const auto train = [&](models::EmbeddingUnits units) {
    settings.costs = models::decoder_costs(config, 8, models::Layers::kFused, {}, units);
    Engine engine(world(), settings.engine);
    auto model = models::build_decoder(engine, config, {.embedding_units = units});
    AdamW optimizer(engine.parameters());
    const auto tokens = torch::zeros({1, 8}, at::kLong);
    for (int step = 0; step < 2; ++step) {
      models::accumulate(engine, model, {{tokens, tokens, torch::ones({1})}});
      engine.step(optimizer);
    }
  };
  const auto with_units = [&] { train(models::EmbeddingUnits::kAlways); };
  const auto in_root = [&] { train(models::EmbeddingUnits::kNever); };
  const auto advice_for = [&](const std::function<void()>& run) {
    const auto error = error_of(run);
    return explain_out_of_memory(error, world(), settings).value_or("");
  };
  const double peak = highest_peak_of(with_units);
  settings.engine.memory_budget = std::llround(1.1 * peak);
  EXPECT_THAT(advice_for(in_root),
              AllOf(HasSubstr("cannot be met"), HasSubstr("\n  --shard-embeddings on  ("),
                    HasSubstr("changes the order of fp32 sums")));
  EXPECT_NO_THROW(with_units());

  settings.engine.memory_budget = std::llround(0.9 * peak);
  EXPECT_THAT(advice_for(with_units),
              AllOf(HasSubstr("a rank needs"), testing::Not(HasSubstr("another process")),
                    testing::Not(HasSubstr("--shard-embeddings"))));
}

TEST_F(PlannedMemory, ABudgetThatIsRefusedIsMetWithTheMicroBatchThatIsNamed) {
  const models::DecoderConfig config{256, 64, 160, 3, 4, 2, 16};
  RunSettings settings{.engine = {.memory_budget = 5 << 20},
                       .global_batch = 32 * world().size(),
                       .micro_batch = 32,
                       .costs = models::decoder_costs(config, 64)};
  const auto first_step = [&] {
    Engine engine(world(), settings.engine);
    auto model = models::build_decoder(engine, config);
    AdamW optimizer(engine.parameters());
    const auto tokens = torch::zeros({settings.micro_batch, 64}, at::kLong);
    for (std::int64_t done = 0; done < 32; done += settings.micro_batch)
      models::accumulate(engine, model, {{tokens, tokens, torch::ones({settings.micro_batch})}});
    engine.step(optimizer);
  };
  const auto text = explain_out_of_memory(error_of(first_step), world(), settings).value_or("");
  ASSERT_THAT(text, AllOf(HasSubstr("cannot be met"), HasSubstr("activations"),
                          HasSubstr("--micro-batch ")));
  settings.micro_batch = std::stoi(text.substr(text.find("--micro-batch ") + 14));
  EXPECT_NO_THROW(first_step()) << text;
}

}  // namespace
}  // namespace tandem::test
