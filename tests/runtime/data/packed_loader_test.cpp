#include <torch/types.h>
#include <torch/utils.h>

#include <tuple>
#include <utility>

#include "runtime/data/dialogues.h"
#include "support/errors.h"
#include "support/folder.h"
#include "support/numbers.h"
#include "support/twins.h"
#include "tandem/collectives.h"
#include "tandem/data_loader.h"
#include "tandem/mixture.h"
#include "tandem/models.h"
#include "tandem/subset.h"
#include "tandem/token_dataset.h"

namespace tandem::test {
namespace {

// How often each dialogue counts in a step, over all ranks. Checks all that the batches say.
Tensor dialogues_in(Step& step, const Dialogues& dialogues) {
  const auto counts = torch::zeros({dialogues.size()});
  std::int64_t real = 0;
  std::int64_t computed = 0;
  for (auto& batch : step) {
    const auto tokens = read_on_device(batch["tokens"]).cpu();
    const auto targets = read_on_device(batch["targets"]).cpu();
    EXPECT_EQ(batch.count_unpadded("targets"), (targets >= 0).sum().item<std::int64_t>());
    computed += tokens.numel();
    for (std::int64_t row = 0; row < batch.size(); ++row) {
      if (batch.weights()[row].item<float>() == 0) continue;
      const auto filled = batch.lengths("tokens")[row].item<std::int64_t>();
      real += filled;
      EXPECT_TRUE(targets[row].slice(0, filled).eq(-100).all().item<bool>());
      std::int64_t end = 0;
      for (const auto length : batch.documents().empty() ? Lengths{filled} : batch.documents()) {
        const auto start = std::exchange(end, end + length);
        const auto index = tokens[row][start].item<std::int64_t>() - 1;
        if (index < 0) {
          EXPECT_TRUE(targets[row].slice(0, start, end).eq(-100).all().item<bool>());
          continue;
        }
        EXPECT_TRUE(tokens[row].slice(0, start, end).equal(dialogues.tokens(index)));
        EXPECT_TRUE(targets[row].slice(0, start, end).equal(dialogues.targets(index)));
        counts[index] += 1;
      }
      EXPECT_EQ(end, batch.documents().empty() ? filled : tokens.size(1));
    }
  }
  const auto told = step.tokens().value_or(StepTokens());
  EXPECT_EQ(sum_over_ranks(computed), told.computed);
  const auto read = sum_over_ranks(real);
  EXPECT_TRUE(read == static_cast<double>(told.real) || dialogues.bad >= 0);
  EXPECT_EQ(sum_over_ranks(step.size()), step.size() * world().size());
  const auto all = counts.to(device(world()));
  all_reduce(world(), all);
  return all.cpu();
}

TEST(PackedLoader, StepsHaveTheSamplesThatTheyHaveWithoutPacking) {
  const Dialogues dialogues(uneven_lengths());
  for (const auto& [batch, micro_batch, workers, last] : {std::tuple{1, 0, 1, LastBatch::kWrap},
                                                          {7, 0, 0, LastBatch::kDrop},
                                                          {7, 1, 3, LastBatch::kFill},
                                                          {24, 2, 2, LastBatch::kWrap}}) {
    LoaderOptions options{.global_batch = batch,
                          .micro_batch = micro_batch,
                          .seed = 4,
                          .workers = workers,
                          .steps = 5,
                          .last_batch = last,
                          .uneven_shares = true};
    DataLoader padded(world(), dialogues, options);
    Tensors expected;
    for (auto& step : padded) expected.push_back(dialogues_in(step, dialogues));
    options.uneven_shares = false;
    options.pack = true;
    DataLoader packed(world(), dialogues, options);
    for (int pass = 0; pass < 2; ++pass) {
      packed.seek(0);
      Tensors actual;
      for (auto& step : packed) actual.push_back(dialogues_in(step, dialogues));
      EXPECT_TRUE(torch::stack(actual).equal(torch::stack(expected))) << "global batch " << batch;
      EXPECT_EQ(packed.position(), padded.position());
    }
    EXPECT_EQ(packed.mark().order, padded.mark().order);
  }
}

TEST(PackedLoader, TakesFewerMicroBatchesUnlessToldToKeepThem) {
  Lengths lengths(24, 2);
  lengths[0] = 50;
  for (const bool keeps : {false, true}) {
    DataLoader loader(
        world(), Dialogues(lengths),
        {.global_batch = 24, .micro_batch = 2, .pack = true, .keep_micro_batches = keeps});
    EXPECT_EQ(loader.begin()->size(), keeps ? 12 / world().size() : 1);
  }
}

TEST(PackedLoader, ARankReadsOnlyItsOwnSamples) {
  const Dialogues dialogues(uneven_lengths());
  DataLoader loader(world(), dialogues, {.global_batch = 17, .workers = 0, .pack = true});
  EXPECT_EQ(dialogues_in(*loader.begin(), dialogues).sum().item<float>(), 17);
  EXPECT_EQ(sum_over_ranks(*dialogues.reads), 17);
}

TEST(PackedLoader, PaddingStandsInForABadSample) {
  Dialogues dialogues(uneven_lengths());
  dialogues.bad = 4;
  DataLoader loader(world(), dialogues, {.global_batch = 17, .max_bad_samples = 1, .pack = true});
  const auto expected = torch::ones({17});
  expected[4] = 0;
  EXPECT_TRUE(dialogues_in(*loader.begin(), dialogues).equal(expected));
  EXPECT_EQ(sum_over_ranks(loader.skipped()), 1);
}

TEST(PackedLoader, RefusesDataSetsThatItCannotPack) {
  const auto first_batch = [](const Dataset& dataset) {
    DataLoader loader(world(), dataset, {.global_batch = 6, .pack = true});
    loader.begin()->begin();
  };
  EXPECT_TRUE(refuses([&] { first_batch(Numbers(6)); }, {"'id'", "all fields need padding"}));
  Dialogues dialogues(Lengths(6, 5));
  dialogues.promises = [](std::int64_t) { return std::nullopt; };
  EXPECT_TRUE(refuses([&] { first_batch(dialogues); }, {"override Dataset::sample_length"}));
  dialogues.promises = [](std::int64_t) { return 6; };
  EXPECT_TRUE(refuses([&] { first_batch(dialogues); }, {"has 6 as its sample_length", "0 to 5"}));
  dialogues.promises = [](std::int64_t) { return 4; };
  EXPECT_TRUE(refuses([&] { first_batch(dialogues); }, {"a length of 5", "sample_length is 4"}));
}

TEST(PackedLoader, OnlyTheSourceWithBoundariesIsSplitAtItsEndToken) {
  const Folder folder;
  const TokenDataset text(folder.write("a.txt", "ab.cde..f.g"), {.seq_len = 10});
  const auto documents = std::make_shared<TokenDataset>(text.with_boundaries('.'));
  EXPECT_NE(documents->fingerprint(), text.fingerprint());
  const auto whole = std::make_shared<Subset>(std::make_shared<TokenDataset>(text), Lengths{0});
  DataLoader loader(world(), Mixture({documents, whole}), {.global_batch = 2, .pack = true});
  std::int64_t split = 0;
  std::int64_t unsplit = 0;
  for (auto& batch : *loader.begin()) {
    auto lengths = batch.documents().begin();
    const auto filled = batch.lengths("targets").item<std::int64_t>();
    for (std::int64_t start = 0; start < filled; start += 10) {
      const auto targets = batch["targets"][0].slice(0, start, start + 10).cpu();
      if (*lengths == 10) {
        EXPECT_TRUE(targets.gt(0).all().item<bool>());
        ++lengths;
        ++unsplit;
        continue;
      }
      EXPECT_EQ(Lengths(lengths, lengths + 4), (Lengths{3, 4, 1, 2}));
      EXPECT_TRUE(targets.equal(
          torch::tensor(Lengths{'b', '.', -100, 'd', 'e', '.', -100, -100, '.', -100})));
      lengths += 4;
      ++split;
    }
  }
  EXPECT_EQ(sum_over_ranks(split), 1);
  EXPECT_EQ(sum_over_ranks(unsplit), 1);
}

TEST(PackedLoader, ADecoderGetsTheLossAndGradientsOfEachSampleAlone) {
  using models::Layers;
  const Dialogues dialogues(uneven_lengths());
  for (const auto& [batch, micro_batch, window, recompute, layers, by_layer] :
       {std::tuple{17, 0, 0, 0, Layers::kFused, false},
        {17, 1, 7, 2, Layers::kFused, false},
        {9, 2, 7, 1, Layers::kPlain, true},
        {1, 0, 0, 2, Layers::kFused, true}}) {
    models::DecoderConfig config{.vocab_size = Dialogues::kVocabulary,
                                 .hidden_size = 24,
                                 .intermediate_size = 41,
                                 .num_hidden_layers = 2,
                                 .num_attention_heads = 4,
                                 .num_key_value_heads = 2,
                                 .head_dim = 8,
                                 .initializer_range = 0.2};
    if (window > 0) config.sliding_window = window;
    Engine engine(world());
    auto sharded = models::build_decoder(engine, config,
                                         {.seed = 3, .recompute = recompute, .layers = layers});
    const Watch watch(engine);
    torch::manual_seed(3);
    models::Decoder plain(config, engine.device(), Layers::kPlain);

    Tensors losses;
    for (std::int64_t index = 0; index < batch; ++index) {
      const auto targets = dialogues.targets(index).unsqueeze(0).to(engine.device());
      const auto states = plain->hidden({dialogues.tokens(index).unsqueeze(0).to(engine.device())});
      losses.push_back(plain->losses(states[0], targets).masked_select(targets >= 0));
    }
    const auto loss = torch::cat(losses).mean();
    loss.backward();

    DataLoader loader(world(), dialogues,
                      {.global_batch = batch,
                       .micro_batch = micro_batch,
                       .shuffle = false,
                       .steps = 1,
                       .pack = true,
                       .keep_micro_batches = by_layer});
    EXPECT_NEAR(models::validation_loss(world(), sharded, loader), loss.item<double>(), 1e-5);
    loader.seek(0);
    models::accumulate(engine, sharded, *loader.begin(), by_layer);
    engine.finish_gradients();
    const auto whole = plain->named_parameters();
    for (const auto& parameter : engine.named_parameters()) {
      const auto expected = whole[parameter.name].grad().flatten();
      const auto joined = expected.clone();
      joined.slice(0, parameter.begin, parameter.end).copy_(parameter.slice.grad());
      EXPECT_LE(relative_error(joined, expected), 1e-5) << parameter.name << ", batch " << batch;
    }
  }
}

}  // namespace
}  // namespace tandem::test
