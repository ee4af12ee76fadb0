#include <torch/utils.h>

#include <iostream>
#include <tuple>

#include "models/rotary.h"
#include "runtime/data/dialogues.h"
#include "runtime/models/small_families.h"
#include "support/context_sizes.h"
#include "support/tensor_memory.h"
#include "support/twins.h"
#include "tandem/data_loader.h"
#include "tandem/models.h"
#include "tandem/nn.h"
#include "tandem/optim.h"

namespace tandem::test {
namespace {

models::DecoderConfig with_twelve_heads(models::DecoderConfig config) {
  config.vocab_size = Dialogues::kVocabulary;
  config.num_attention_heads = 12;
  return config;
}

struct SplitRun {
  models::DecoderConfig config =
      with_twelve_heads(small_family("llama", R"("num_hidden_layers": 2)"));
  Lengths lengths = {13, 5, 24, 9};
  std::int64_t micro_batch = 0;
  bool packs = false;
  bool by_layer = false;
  models::DecoderOptions model;
  EngineOptions engine;
};

// One step over all the samples, against a plain model that runs each alone.
void expect_step_of_one_process(SplitRun run) {
  const Dialogues dialogues(run.lengths);
  const auto place = device(world());
  torch::manual_seed(run.model.seed);
  models::Decoder plain(run.config, place, models::Layers::kPlain);
  Tensors losses;
  for (std::int64_t index = 0; index < dialogues.size(); ++index) {
    const auto targets = dialogues.targets(index).unsqueeze(0).to(place);
    const auto states = plain->hidden({dialogues.tokens(index).unsqueeze(0).to(place)});
    losses.push_back(plain->losses(states[0], targets).masked_select(targets >= 0));
  }
  const auto loss = torch::cat(losses).mean();
  loss.backward();
  const auto whole = plain->named_parameters();

  for (const int size : context_sizes()) {
    SCOPED_TRACE(testing::Message() << "context size " << size);
    Engine engine(world(), run.engine);
    auto sharded = models::build_decoder(engine, run.config, run.model);
    const Watch watch(engine);
    DataLoader loader(world(), dialogues,
                      {.global_batch = dialogues.size(),
                       .micro_batch = run.micro_batch,
                       .shuffle = false,
                       .steps = 1,
                       .uneven_shares = true,
                       .pack = run.packs,
                       .context_size = size});
    EXPECT_NEAR(models::validation_loss(world(), sharded, loader), loss.item<double>(), 1e-5);
    loader.seek(0);
    models::accumulate(engine, sharded, *loader.begin(), run.by_layer);
    engine.finish_gradients();
    for (const auto& parameter : engine.named_parameters()) {
      const auto expected = whole[parameter.name].grad().flatten();
      const auto joined = expected.clone();
      joined.slice(0, parameter.begin, parameter.end).copy_(parameter.slice.grad());
      EXPECT_LE(relative_error(joined, expected), 1e-5) << parameter.name;
    }
    AdamW optimizer(engine.parameters(), {});
    EXPECT_NEAR(engine.step(optimizer).loss(), loss.item<double>(), 1e-5);
  }
}

TEST(SplitDecoder, LossAndGradientsAreNotScaledByTheContextSize) {
  expect_step_of_one_process({.lengths = {12, 12, 12, 12}});
  expect_step_of_one_process({.model = {.layers = models::Layers::kPlain}});
}

TEST(SplitDecoder, GradientsAreSummedOverTheContextRanksWhenEachIsAReplica) {
  expect_step_of_one_process({.engine = {.shard_size = 1}});
}

TEST(SplitDecoder, TheLossDoesNotDependOnTheContextSizeUnderAccumulation) {
  for (const bool by_layer : {false, true})
    expect_step_of_one_process({.micro_batch = 1, .by_layer = by_layer});
}

TEST(SplitDecoder, ARankWithOnlyPaddingOrNoTargetStillTakesPart) {
  expect_step_of_one_process({.lengths = {1, 2, 1, 6}, .micro_batch = 1});
}

TEST(SplitDecoder, RecomputationRepeatsTheExchanges) {
  expect_step_of_one_process({.micro_batch = 2, .model = {.recompute = 1}});
  expect_step_of_one_process(
      {.micro_batch = 1, .packs = true, .by_layer = true, .model = {.recompute = 2}});
}

TEST(SplitDecoder, EveryFamilyGivesEachPackedDocumentItsOwnPositions) {
  for (const auto& family : small_families())
    expect_step_of_one_process(
        {.config = with_twelve_heads(family), .lengths = {4, 13, 1, 5}, .packs = true});
}

TEST(SplitDecoder, RotaryTablesAreThePartsOfTheWholeRowsTables) {
  const auto config = small_families().back();
  const models::RotaryTables tables({config.rope_theta, config.rope_scaling}, 4, device(world()));
  const auto tokens = torch::zeros({2, 7}, device(world()));
  // longrope's threshold of 5 lies above the length of a part, and below that of the row.
  for (const auto& documents : {Lengths{}, Lengths{1, 6, 3, 4}}) {
    const auto whole = tables.positions(tokens, documents, at::kFloat).sin.expand({2, 7, 4});
    for (const int size : context_sizes()) {
      const SequenceSplit split{ProcessGroup(world(), size), 7};
      const auto part = tables.positions(split.part_of(tokens), documents, at::kFloat, split).sin;
      ASSERT_EQ(part.size(-2), split.part_length());
      const auto own = split.unpadded_length();
      EXPECT_TRUE(part.expand({2, -1, 4})
                      .slice(1, 0, own)
                      .allclose(split.part_of(whole).slice(1, 0, own), 0, 1e-6));
    }
  }
}

/// Of one row: `kept` is what forward leaves for backward, and `peak` is that of both.
TensorMemory activations(Engine& engine, models::Decoder& model, std::int64_t length,
                         int context_size) {
  DataLoader loader(
      world(), Dialogues(Lengths(world().size(), length)),
      {.global_batch = world().size() / context_size, .workers = 0, .context_size = context_size});
  const auto batch = models::micro_batch_of(*loader.begin()->begin());
  models::accumulate(engine, model, {batch});  // which allocates the engine's buffers
  nn::DeferredLoss loss;
  Tensor count;
  const auto kept = measure_device_tensors([&] { count = model->add_losses(loss, {batch}); }).kept;
  loss.backward(engine, count);
  return {.peak = measure_device_tensors([&] { models::accumulate(engine, model, {batch}); }).peak,
          .kept = kept};
}

TEST(SplitDecoder, ARanksActivationsFallToAboutOneInN) {
  if (world().size() == 1) GTEST_SKIP() << "it needs several ranks";
  if (uses_doubles()) GTEST_SKIP() << "emulated kernels allocate what real ones do not";
  for (const auto& [key_heads, recompute, length] :
       {std::tuple{12, 0, 383}, {1, 0, 383}, {12, 3, 767}}) {
    Engine engine(world());
    auto model = models::build_decoder(engine,
                                       {.vocab_size = Dialogues::kVocabulary,
                                        .hidden_size = 48,
                                        .intermediate_size = 168,
                                        .num_hidden_layers = 3,
                                        .num_attention_heads = 12,
                                        .num_key_value_heads = key_heads,
                                        .head_dim = 4},
                                       {.recompute = recompute});
    const auto whole = activations(engine, model, length, 1);
    for (const int size : context_sizes()) {
      const auto part = activations(engine, model, length, size);
      const double kept = static_cast<double>(part.kept) / static_cast<double>(whole.kept);
      const double peak = static_cast<double>(part.peak) / static_cast<double>(whole.peak);
      if (world().rank() == 0) {
        std::cout << "context size " << size << ", " << key_heads << " key heads, " << recompute
                  << " blocks recomputed: " << kept << " of " << whole.kept << " bytes kept, "
                  << peak << " of a peak of " << whole.peak << "\n";
      }
      // A block saves 12 to 14 widths for a token. Attention's result is saved on both sides of
      // the exchange, which is one more, and repeating a single key head adds up to half of one.
      const double most = (key_heads == 1 ? 1.15 : 1.1) / size;
      EXPECT_LE(kept, most);
      EXPECT_LE(peak, most);
    }
  }
}

}  // namespace
}  // namespace tandem::test
