// The decoder with its embedding and head as units, against the same with them in the root.
#include <torch/utils.h>

#include <algorithm>
#include <functional>
#include <map>

#include "cost/workload.h"
#include "decoder_steps.h"
#include "small_families.h"
#include "support/libtorch_calls.h"
#include "support/shared_folder.h"
#include "support/tensor_memory.h"
#include "support/twins.h"
#include "tandem/checkpoints.h"
#include "tandem/models.h"
#include "tandem/nn.h"
#include "tandem/verify.h"
#include "trace/engine_job.h"

namespace tandem::test {
namespace {

using models::EmbeddingUnits;

models::DecoderConfig untied(const std::string& family = "llama", const std::string& fields = "") {
  auto config = small_family(family, fields);
  config.tie_word_embeddings = false;
  config.num_hidden_layers = 3;
  config.sliding_layers.clear();
  return config;
}

struct UnitsCase {
  const char* name;
  models::DecoderConfig config = untied();
  EngineOptions engine;
  models::DecoderOptions decoder;
  bool by_layer = false;
  double tolerance = 1e-5;
};

struct DecoderRun {
  DecoderRun(const UnitsCase& setting, EmbeddingUnits units)
      : engine(world(), setting.engine),
        model(models::build_decoder(engine, setting.config, with(setting.decoder, units))),
        optimizer(engine.parameters(), {.lr = 0.01, .eps = 1e-3}) {}

  static models::DecoderOptions with(models::DecoderOptions options, EmbeddingUnits units) {
    options.embedding_units = units;
    return options;
  }

  Engine engine;
  models::Decoder model;
  AdamW optimizer;
};

/// Each step's loss and gradient norm, and a score of the logits and of the losses after it.
std::vector<double> figures_of(const UnitsCase& setting, EmbeddingUnits units) {
  DecoderRun run(setting, units);
  EXPECT_EQ(run.model->has_embedding_units(), units == EmbeddingUnits::kAlways);
  const Watch watch(run.engine);
  std::vector<double> figures;
  for (int step = 0; step < 3; ++step) {
    const auto stats =
        train_on_counting(run.engine, run.model, run.optimizer, step, setting.by_layer);
    const torch::NoGradGuard no_grad;
    const auto batch = counting_batches(run.engine.device(), 9)[0];
    const auto logits = run.model(batch.tokens).to(torch::kFloat);
    const auto losses = run.model->losses(run.model->packed_hidden(batch), batch.targets);
    figures.insert(figures.end(), {stats.loss(), stats.grad_norm(), logits.norm().item<double>(),
                                   losses.sum().item<double>()});
  }
  return figures;
}

void expect_same_with_units(const std::vector<UnitsCase>& cases) {
  for (const auto& each : cases) {
    const auto expected = figures_of(each, EmbeddingUnits::kNever);
    const auto actual = figures_of(each, EmbeddingUnits::kAlways);
    for (std::size_t i = 0; i < expected.size(); ++i)
      EXPECT_NEAR(actual[i], expected[i], each.tolerance * expected[i]) << each.name << ", " << i;
  }
}

TEST(EmbeddingUnits, TrainAndEvaluateAsTheRootDoes) {
  const auto capped = untied("gemma3_text", R"("sliding_window": 5, "pad_token_id": 5,
      "final_logit_softcapping": 3.0)");
  const models::DecoderOptions plain{.layers = models::Layers::kPlain};
  expect_same_with_units(
      {{.name = "clipped", .engine = {.max_grad_norm = 0.5}},
       {.name = "by layer", .decoder = {.recompute = 2}, .by_layer = true},
       {.name = "plain", .decoder = plain},
       {.name = "capped", .config = capped, .by_layer = true},
       {.name = "capped and plain", .config = capped, .decoder = plain, .by_layer = true},
       {.name = "scaled", .config = untied("granite", R"("logits_scaling": 1.7)")}});
}

TEST(EmbeddingUnits, TakeAdaptersAndFrozenWeights) {
  const models::Tuning on_head{.lora_rank = 2, .lora_targets = {"v_proj", "lm_head"}};
  expect_same_with_units(
      {{.name = "LoRA", .decoder = {.recompute = 3, .tuning = {.lora_rank = 3}}},
       {.name = "LoRA on the head", .decoder = {.tuning = on_head}, .by_layer = true},
       {.name = "the same, plain",
        .decoder = {.layers = models::Layers::kPlain, .tuning = on_head}},
       {.name = "frozen embedding",
        .decoder = {.recompute = 1, .tuning = {.freeze = {"embed_tokens"}}}},
       {.name = "frozen head", .decoder = {.tuning = {.freeze = {"lm_head"}}}},
       {.name = "only the head", .decoder = {.tuning = {.freeze = {"model"}}}},
       {.name = "only the embedding",
        .decoder = {.tuning = {.freeze = {"layers", "model.norm", "lm_head"}}}}});
}

TEST(EmbeddingUnits, WorkWithTheEnginesOptions) {
  // The order of a sum can flip a weight's rounding to 16 bits.
  constexpr double kOneRounding = 0x1p-8;
  expect_same_with_units(
      {{.name = "a budget", .engine = {.memory_budget = 1 << 30}},
       {.name = "a buffer each", .engine = {.weight_buffers = kAllUnits}},
       {.name = "replicas", .engine = {.shard_size = 1}},
       {.name = "offloaded", .engine = {.offload = Offload::kOptimizer, .offload_chunk = 256}},
       {.name = "fp16",
        .engine = {.compute_dtype = at::kHalf, .initial_loss_scale = 8},
        .tolerance = kOneRounding},
       {.name = "bf16 state",
        .engine = {.compute_dtype = at::kBFloat16, .state_dtype = at::kBFloat16},
        .by_layer = true,
        .tolerance = 4 * kOneRounding}});
}

TEST(EmbeddingUnits, GiveGradientsThroughTheLogitsAndTheLosses) {
  using Loss = std::function<Tensor(models::Decoder&, const models::MicroBatch&)>;
  const Loss of_logits = [](auto& model, const auto& batch) { return score(model(batch.tokens)); };
  const Loss of_losses = [](auto& model, const auto& batch) {
    return score(model->losses(model->packed_hidden(batch), batch.targets));
  };
  for (const auto& loss : {of_logits, of_losses}) {
    const auto report = verify(
        world(),
        [](Engine& engine) {
          return models::build_decoder(engine, untied(),
                                       {.embedding_units = EmbeddingUnits::kAlways});
        },
        [&](auto& model) { return loss(model, counting_batches(device(world()), 0)[0]); });
    EXPECT_TRUE(report.ok) << report.message;
  }
}

TEST(EmbeddingUnits, KeepTheNamesTheirOrderTheValuesAndTheSamples) {
  struct Start {
    std::vector<std::string> names;
    Tensors values;
    std::vector<std::string> recomputed;
    std::string sample;
  };
  const auto start_with = [](EmbeddingUnits units) {
    const models::Tuning tuning{.lora_rank = 2, .lora_targets = {"q_proj", "lm_head"}};
    DecoderRun run({.config = untied("llama", R"("pad_token_id": 3, "vocab_size": 256)"),
                    .decoder = {.seed = 4, .recompute = 1, .tuning = tuning}},
                   units);
    Start start{.names = run.model->named_parameters().keys(),
                .recomputed = run.engine.memory().recomputed,
                .sample = models::generate(run.model, run.engine.device(), 4, 12)};
    for (const auto& each : run.engine.named_parameters()) start.names.push_back(each.name);
    std::map<std::string, Tensor> whole;
    run.engine.edit(*run.model,
                    [&](const std::string& name, Tensor& x) { whole[name] = x.clone(); });
    for (const auto& [name, values] : whole) start.values.push_back(values);
    return start;
  };
  const auto expected = start_with(EmbeddingUnits::kNever);
  const auto actual = start_with(EmbeddingUnits::kAlways);
  EXPECT_EQ(actual.names, expected.names);
  EXPECT_TRUE(identical(actual.values, expected.values));
  EXPECT_EQ(actual.sample, expected.sample);
  EXPECT_THAT(actual.recomputed, testing::ElementsAre("model.layers.0"));
}

TEST(EmbeddingUnits, ACheckpointMovesToThemAndBack) {
  for (const auto& tuning : {models::Tuning(), models::Tuning{.freeze = {"embed_tokens"}}}) {
    const UnitsCase setting{.decoder = {.tuning = tuning}};
    DecoderRun straight(setting, EmbeddingUnits::kNever);
    const SharedFolder folder;
    for (int step = 0; step < 4; ++step) {
      DecoderRun run(setting, step % 2 == 1 ? EmbeddingUnits::kAlways : EmbeddingUnits::kNever);
      Checkpoints checkpoints(world(), folder.path());
      checkpoints.track("model", run.engine);
      checkpoints.track("optimizer", run.optimizer);
      EXPECT_EQ(checkpoints.resume().value_or(0), step);
      const double expected =
          train_on_counting(straight.engine, straight.model, straight.optimizer, step, true).loss();
      EXPECT_NEAR(train_on_counting(run.engine, run.model, run.optimizer, step, true).loss(),
                  expected, 1e-5 * expected);
      checkpoints.save(step + 1);
    }
  }
}

TEST(EmbeddingUnits, ByLayerTheHeadIsGatheredAndReducedOnceAndMakesItsLogitsOnce) {
  const auto products_with = [](EmbeddingUnits units, const auto& check) {
    // The first step under a budget recomputes all that it can.
    DecoderRun run({.engine = {.memory_budget = 1 << 30}}, units);
    const Watch watch(run.engine);
    auto calls = libtorch_calls([&] {
      models::accumulate(run.engine, run.model, counting_batches(run.engine.device(), 0));
    });
    check(watch);
    return calls["aten::mm"] + calls["aten::addmm"] + calls["aten::addmm_"];
  };
  const auto check_traffic = [](const Watch& watch) {
    using Operation = Watch::Operation;
    constexpr int kHead = 4;
    const auto count = [&](Operation::Kind kind) {
      return std::ranges::count(watch.seen(kind), kHead, &Operation::unit);
    };
    EXPECT_EQ(count(Operation::Kind::kGather), world().size() > 1 ? 1 : 0);
    EXPECT_EQ(count(Operation::Kind::kClose), 1);
  };
  const int expected = products_with(EmbeddingUnits::kNever, [](const Watch&) {});
  EXPECT_GT(expected, 0);
  EXPECT_EQ(products_with(EmbeddingUnits::kAlways, check_traffic), expected);
}

TEST(EmbeddingUnits, NeitherIsWholeBesideTheOtherAndTheirGradientsTakeNoMemory) {
  if (world().device_kind() == DeviceKind::kCuda) GTEST_SKIP() << "it measures the CPU's allocator";
  const auto config = untied("llama", R"("vocab_size": 12000, "hidden_size": 128)");
  const double matrix = 4.0 * 12000 * 128;
  Engine engine(world());
  models::Decoder model(nullptr);
  const auto built = measure_tensors([&] {
    model = models::Decoder(config, engine, models::Layers::kFused, 0, models::Tuning(),
                            EmbeddingUnits::kAlways);
  });
  EXPECT_LT(built.peak - built.kept, 1.1 * matrix);
  EXPECT_LT(built.kept, 2.2 * matrix / world().size());
  engine.attach(*model);
  const auto batch = counting_batches(engine.device(), 0)[0];
  EXPECT_LT(measure_tensors([&] { models::accumulate(engine, model, {batch}); }).peak, matrix / 2);
}

TEST(EmbeddingUnits, TheDecoderChoosesAsThePlannerDoes) {
  if (world().size() > 1) GTEST_SKIP() << "each rank would draw 100 million weights";
  const models::DecoderConfig config{17000, 2048, 3072, 1, 16, 16, 128};
  const auto costs = models::decoder_costs(config, 64);
  for (const auto state_dtype : {at::kFloat, at::kBFloat16}) {
    Engine engine(world(), {.compute_dtype = at::kBFloat16, .state_dtype = state_dtype});
    const bool has_units = models::Decoder(config, engine)->has_embedding_units();
    EXPECT_EQ(has_units, state_dtype == at::kBFloat16);
    const auto planned = costs.model->workload(detail::engine_job(engine.options(), 1), false);
    EXPECT_EQ(planned.units.size(), has_units ? 3 : 1);
  }
}

TEST(EmbeddingUnits, AreRefusedForTiedWeights) {
  auto config = untied();
  config.tie_word_embeddings = true;
  EXPECT_TRUE(refuses([&] { const DecoderRun run({.config = config}, EmbeddingUnits::kAlways); },
                      {"--shard-embeddings is on", "also its head", "auto or off"}));
}

}  // namespace
}  // namespace tandem::test
