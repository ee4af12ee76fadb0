#include <torch/types.h>

#include <tuple>

#include "runtime/data/dialogues.h"
#include "support/context_sizes.h"
#include "support/errors.h"
#include "support/folder.h"
#include "support/numbers.h"
#include "tandem/data_loader.h"
#include "tandem/token_dataset.h"
#include "tandem/train/data.h"

namespace tandem::test {
namespace {

// The members' parts of a field side by side, with their padding.
Tensor joined_parts(const Batch& batch, const char* field) {
  const auto part = read_on_device(batch[field]);
  if (!batch.split()) return part.cpu();
  return all_gather(batch.split()->group, part).transpose(0, 1).flatten(1, 2).cpu();
}

// How often each dialogue counts in a step, over all groups. Checks all that the batches say.
Tensor split_dialogues_in(Step& step, const Dialogues& dialogues, int context_size) {
  const auto counts = torch::zeros({dialogues.size()});
  std::int64_t computed = 0;
  for (auto& batch : step) {
    EXPECT_EQ(batch.split().has_value(), context_size > 1);
    const auto tokens = joined_parts(batch, "tokens"), targets = joined_parts(batch, "targets");
    const auto length = batch.split() ? batch.split()->length : tokens.size(1);
    EXPECT_EQ(batch["tokens"].size(1), (length + context_size - 1) / context_size);
    EXPECT_EQ(batch.count_unpadded("targets"), (batch["targets"] >= 0).sum().item<std::int64_t>());
    computed += batch["tokens"].numel();
    for (std::int64_t row = 0; row < batch.size(); ++row) {
      const auto filled = batch.lengths("tokens")[row].item<std::int64_t>();
      EXPECT_TRUE(targets[row].slice(0, filled).eq(-100).all().item<bool>());
      EXPECT_FALSE(tokens[row].slice(0, filled).any().item<bool>());
      if (batch.weights()[row].item<float>() == 0) continue;
      std::int64_t end = 0;
      for (const auto each : batch.documents().empty() ? Lengths{filled} : batch.documents()) {
        const auto start = std::exchange(end, end + each);
        const auto index = tokens[row][start].item<std::int64_t>() - 1;
        if (index < 0) continue;
        EXPECT_TRUE(tokens[row].slice(0, start, end).equal(dialogues.tokens(index)));
        EXPECT_TRUE(targets[row].slice(0, start, end).equal(dialogues.targets(index)));
        counts[index] += 1;
      }
      EXPECT_EQ(end, batch.documents().empty() ? filled : length);
    }
  }
  EXPECT_EQ(sum_over_ranks(computed), step.tokens().value_or(StepTokens()).computed);
  all_reduce(world(), counts);
  return counts / context_size;
}

Tensor split_steps(DataLoader& loader, const Dialogues& dialogues, int context_size) {
  Tensors steps;
  for (auto& step : loader) steps.push_back(split_dialogues_in(step, dialogues, context_size));
  return torch::stack(steps);
}

TEST(SplitLoader, StepsHaveTheSamplesThatTheyHaveOnWholeRows) {
  const Dialogues dialogues(uneven_lengths());
  for (const auto& [batch, micro_batch, workers, last] : {std::tuple{1, 0, 1, LastBatch::kWrap},
                                                          {7, 0, 0, LastBatch::kDrop},
                                                          {7, 2, 3, LastBatch::kFill}}) {
    LoaderOptions options{.global_batch = batch,
                          .micro_batch = micro_batch,
                          .seed = 4,
                          .workers = workers,
                          .steps = 4,
                          .last_batch = last,
                          .uneven_shares = true};
    DataLoader whole(world(), dialogues, options);
    const auto expected = split_steps(whole, dialogues, 1);
    for (const int size : context_sizes()) {
      for (const bool packs : {false, true}) {
        options.context_size = size;
        options.pack = packs;
        DataLoader split(world(), dialogues, options);
        EXPECT_TRUE(split_steps(split, dialogues, size).equal(expected))
            << batch << " over " << size;
        EXPECT_EQ(split.position(), whole.position());
      }
    }
  }
}

TEST(SplitLoader, CountsEachTokenOnce) {
  const Dialogues dialogues({5, 11, 2, 7});
  for (const int size : context_sizes()) {
    DataLoader loader(world(), dialogues, {.global_batch = 4, .pack = true, .context_size = size});
    auto& step = *loader.begin();
    EXPECT_EQ(step.tokens().value_or(StepTokens()).real, 25);
    std::int64_t targets = 0;
    for (auto& batch : step) targets += batch.count_unpadded("targets").value_or(0);
    EXPECT_EQ(sum_over_ranks(targets), 4 + 8 + 2 + 5);
  }
}

TEST(SplitLoader, NoTargetIsLostAtThePartsEndsAndNoneIsAddedByTheirPadding) {
  const Folder folder;
  const TokenDataset text(folder.write("a.txt", "abcdefghijklmn"), {.seq_len = 13});
  DataLoader loader(world(), text, {.global_batch = 1, .context_size = world().size()});
  const auto& batch = *loader.begin()->begin();
  const auto tokens = joined_parts(batch, "tokens")[0], targets = joined_parts(batch, "targets")[0];
  EXPECT_FALSE(batch.has_lengths("tokens"));
  EXPECT_TRUE(tokens.slice(0, 0, 13).equal(torch::arange(13) + 'a'));
  EXPECT_TRUE(targets.slice(0, 0, 13).equal(torch::arange(13) + 'b'));
  EXPECT_TRUE(targets.slice(0, 13).eq(-100).all().item<bool>());
}

TEST(SplitLoader, CollateSeesWholeRowsAndWhatItAddsIsCutToo) {
  LoaderOptions options{.global_batch = 1, .context_size = world().size()};
  options.collate = [](Batch& batch) {
    batch.set("pairs", torch::arange(2 * batch["tokens"].size(1)).view({1, -1, 2}));
    batch.set("length", torch::full({1}, batch["tokens"].size(1)));
  };
  options.split_padding["pairs"] = -7;
  DataLoader loader(world(), Dialogues({13}), options);
  const auto& batch = *loader.begin()->begin();
  const auto pairs = joined_parts(batch, "pairs").flatten();
  EXPECT_TRUE(pairs.slice(0, 0, 26).equal(torch::arange(26)));
  EXPECT_TRUE(pairs.slice(0, 26).eq(-7).all().item<bool>());
  EXPECT_EQ(batch["length"].item<std::int64_t>(), 13);
}

TEST(SplitLoader, BatchesThatAreKeptAreNotOverwritten) {
  const Dialogues dialogues(uneven_lengths());
  DataLoader loader(
      world(), dialogues,
      {.global_batch = 1, .shuffle = false, .prefetch = 1, .context_size = world().size()});
  std::vector<Batch> kept;
  for (auto& step : loader) kept.push_back(*step.begin());
  for (std::int64_t i = 0; i < dialogues.size(); ++i) {
    const auto length = kept[i].lengths("tokens").item<std::int64_t>();
    EXPECT_TRUE(joined_parts(kept[i], "tokens")[0].slice(0, 0, length).equal(dialogues.tokens(i)));
  }
}

TEST(SplitLoader, ResumesWithAnotherContextSize) {
  const Dialogues dialogues(uneven_lengths());
  LoaderOptions options{
      .global_batch = 5, .steps = 5, .last_batch = LastBatch::kWrap, .pack = true};
  DataLoader whole(world(), dialogues, options);
  const auto expected = split_steps(whole, dialogues, 1).slice(0, 2);
  whole.seek(0);
  ++whole.begin();
  for (const int size : context_sizes()) {
    options.context_size = size;
    DataLoader split(world(), dialogues, options);
    EXPECT_EQ(split.mark().order, whole.mark().order);
    split.resume(whole.mark());
    EXPECT_TRUE(split_steps(split, dialogues, size).equal(expected));
  }
}

TEST(SplitLoader, AGroupSkipsABadSampleTogetherAndCountsItOnce) {
  Dialogues dialogues(uneven_lengths());
  dialogues.bad = 4;
  const auto expected = torch::ones({1, 17});
  expected[0][4] = 0;
  for (const int size : context_sizes()) {
    for (const bool packs : {false, true}) {
      DataLoader loader(world(), dialogues,
                        {.global_batch = 17,
                         .max_bad_samples = 1,
                         .uneven_shares = true,
                         .pack = packs,
                         .context_size = size});
      EXPECT_TRUE(split_steps(loader, dialogues, size).equal(expected));
      EXPECT_EQ(sum_over_ranks(loader.skipped()), 1);
    }
  }
}

TEST(SplitLoader, MembersNeverHoldPartsOfDifferentSamples) {
  if (world().size() == 1) GTEST_SKIP() << "it needs several ranks";
  for (const int size : context_sizes()) {
    // The last group takes the last sample.
    LoaderOptions options{.global_batch = world().size() / size,
                          .shuffle = false,
                          .max_bad_samples = 1,
                          .context_size = size};
    Dialogues dialogues(Lengths(4, 12));
    const auto first_batch = [&] { DataLoader(world(), dialogues, options).begin()->begin(); };
    const auto last_rank = detail::concat("rank ", world().size() - 1, " has");
    if (is_last_rank()) dialogues.bad = options.global_batch - 1;
    EXPECT_TRUE(refuses(first_batch, {"different samples", last_rank, "1 bad samples"}));
    dialogues.bad = -1;
    options.collate = [odd = is_last_rank()](Batch& batch) {
      batch["tokens"][0][0].add_(odd ? 1 : 0);
    };
    EXPECT_TRUE(refuses(first_batch, {"different samples", last_rank, "Sample::seed"}));
  }
}

TEST(SplitLoader, RefusesWhatItCannotSplit) {
  const int ranks = world().size();
  const auto first_batch = [](const Dataset& dataset, const LoaderOptions& options) {
    return [&dataset, options] { DataLoader(world(), dataset, options).begin()->begin(); };
  };
  const Dialogues dialogues(Lengths(4, 13));
  for (const int size : {0, ranks + 1}) {
    EXPECT_TRUE(refuses(first_batch(dialogues, {.global_batch = 4, .context_size = size}),
                        {"does not divide", ranks == 4 ? "use 1, 2 or 4" : "use 1"}));
  }
  if (ranks == 1) return;
  if (ranks == 4) {
    EXPECT_TRUE(refuses(first_batch(dialogues, {.global_batch = 3, .context_size = 2}),
                        {"which leaves 2 groups", "use 2 or 4"}));
  }
  const Folder folder;
  const TokenDataset text(folder.write("a.txt", "abcdefghijklmn"), {.seq_len = 13});
  LoaderOptions options{.global_batch = 1, .context_size = ranks, .split_padding = {{"tokens", 0}}};
  EXPECT_TRUE(refuses([&] { const DataLoader loader(world(), text, options); },
                      {"'targets'", "split_padding", detail::concat("12 or ", 12 + ranks)}));
  options.collate = [](Batch& batch) { batch.set("other", torch::zeros({1, 12})); };
  EXPECT_TRUE(refuses(first_batch(dialogues, options), {"'other'", "one first dimension"}));
}

TEST(SplitLoader, TheTrainersLoadersTakeTheFlag) {
  train::Flags flags;
  flags.default_batch = 1;
  flags.context_size = world().size();
  auto loaders = train::make_loaders(world(), flags, {Dialogues({9, 4}), Dialogues({7})});
  EXPECT_EQ(loaders.global_batch, 1);
  ASSERT_TRUE(loaders.validation);
  const auto& batch = *loaders.validation->begin()->begin();
  EXPECT_EQ(batch["tokens"].size(1), (6 + world().size()) / world().size());
  EXPECT_EQ(loaders.training.begin()->begin()->split().has_value(), world().size() > 1);
}

}  // namespace
}  // namespace tandem::test
