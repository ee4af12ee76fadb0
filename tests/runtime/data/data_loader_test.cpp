#include "tandem/data_loader.h"

#include <torch/types.h>

#include <algorithm>
#include <set>
#include <thread>

#include "support/errors.h"
#include "support/folder.h"
#include "support/numbers.h"
#include "support/twins.h"
#include "tandem/collectives.h"
#include "tandem/token_dataset.h"

namespace tandem::test {
namespace {

using Ids = std::vector<std::int64_t>;

// One loop's steps, each with the ids that count on any rank, sorted.
std::vector<Ids> ids_by_step(DataLoader& loader, std::int64_t size) {
  std::vector<Ids> steps;
  for (auto& step : loader) {
    const auto counts = torch::zeros({size}, device(world()));
    for (auto& batch : step) counts.index_add_(0, read_on_device(batch["id"]), batch.weights());
    all_reduce(world(), counts);
    const auto ids = torch::repeat_interleave(counts.cpu().to(torch::kLong));
    steps.emplace_back(ids.data_ptr<std::int64_t>(), ids.data_ptr<std::int64_t>() + ids.numel());
  }
  return steps;
}

TEST(DataLoader, EachSampleComesOncePerEpochInAnOrderThatIgnoresThreads) {
  const Numbers dataset(101);
  std::vector<Ids> first_epoch;
  for (const int workers : {0, 1, 4}) {
    DataLoader loader(
        world(), dataset,
        {.global_batch = 12, .micro_batch = 5, .workers = workers, .last_batch = LastBatch::kFill});
    const auto steps = ids_by_step(loader, 101);
    if (workers == 0) first_epoch = steps;
    EXPECT_EQ(steps, first_epoch);
    std::multiset<std::int64_t> all;
    for (const auto& ids : steps) all.insert(ids.begin(), ids.end());
    EXPECT_EQ(all.size(), 101);
    EXPECT_EQ(std::set(all.begin(), all.end()).size(), 101);
    EXPECT_NE(ids_by_step(loader, 101), first_epoch) << "the next epoch";
    EXPECT_EQ(loader.position(), 202);
  }
}

TEST(DataLoader, UnevenSharesGiveTheSameStepsOnAnyNumberOfRanks) {
  for (const std::int64_t batch : {1, 7}) {
    DataLoader loader(world(), Numbers(50),
                      {.global_batch = batch,
                       .micro_batch = 2,
                       .shuffle = false,
                       .steps = 3,
                       .uneven_shares = true});
    std::vector<Ids> expected(3);
    for (std::int64_t id = 0; id < 3 * batch; ++id) expected[id / batch].push_back(id);
    EXPECT_EQ(ids_by_step(loader, 50), expected);
  }
}

TEST(DataLoader, AllRanksTakeEquallyManyStepsAndMicroBatches) {
  const auto count = [](std::int64_t size, LastBatch last) {
    DataLoader loader(world(), Numbers(size),
                      {.global_batch = 6, .micro_batch = 1, .last_batch = last});
    Ids counts;
    for (auto& step : loader) {
      counts.push_back(0);
      for (auto& batch : step) counts.back() += batch.size();
      EXPECT_EQ(counts.back(), step.size());
    }
    return counts;
  };
  const std::int64_t share = 6 / world().size();
  EXPECT_EQ(count(13, LastBatch::kDrop), (Ids{share, share}));
  EXPECT_EQ(count(13, LastBatch::kFill), (Ids{share, share, 1}));
  EXPECT_EQ(count(13, LastBatch::kWrap), (Ids{share, share, share}));
  EXPECT_EQ(count(1, LastBatch::kFill), (Ids{1}));
  EXPECT_TRUE(refuses([&] { count(2, LastBatch::kDrop); }, {"2 samples", "kFill"}));
}

TEST(DataLoader, GoesOnFromAnyPositionAndAfterAnUnfinishedLoop) {
  const Numbers dataset(20);
  const LoaderOptions options{.global_batch = 6,
                              .micro_batch = 1,
                              .prefetch = 9,
                              .steps = 4,
                              .last_batch = LastBatch::kWrap};
  DataLoader unbroken(world(), dataset, options);
  const auto first = ids_by_step(unbroken, 20);
  const auto second = ids_by_step(unbroken, 20);
  EXPECT_EQ(unbroken.position(), 48);

  DataLoader loader(world(), dataset, options);
  loader.seek(24);
  EXPECT_EQ(ids_by_step(loader, 20), second);
  loader.seek(0);
  EXPECT_EQ(ids_by_step(loader, 20), first);
  loader.seek(18);
  EXPECT_EQ(loader.begin()->begin()->size(), 1);  // the rest of this step is left unread
  EXPECT_EQ(ids_by_step(loader, 20), second);
}

TEST(DataLoader, ReadsAheadWhileTheCallerIsBusyButNoFurther) {
  const Numbers dataset(600);
  DataLoader loader(world(), dataset, {.global_batch = 6, .prefetch = 3});
  const auto share = 6 / world().size();
  const auto settles_at = [&](int reads) {
    for (int i = 0; i < 20'000 && dataset.reads() < reads; ++i)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    return dataset.reads() == reads;
  };
  EXPECT_TRUE(settles_at(3 * share));
  loader.begin()->begin();
  EXPECT_TRUE(settles_at(4 * share));
}

TEST(DataLoader, NeverOverwritesABatchThatIsHeldAndOtherwiseReusesItsRing) {
  DataLoader loader(world(), Numbers(600), {.global_batch = 6, .shuffle = false, .prefetch = 2});
  Tensors held;
  for (auto& step : loader) {
    for (auto& batch : step) held.push_back(batch["id"][0]);
  }
  const auto first = 6 / world().size() * world().rank();
  EXPECT_TRUE(torch::stack(held).cpu().equal(torch::arange(first, 600, 6)));

  held.clear();
  DataLoader fresh(world(), Numbers(600), {.global_batch = 6, .prefetch = 2});
  std::set<const void*> addresses;
  for (auto& step : fresh) {
    for (auto& batch : step) addresses.insert(batch["id"].const_data_ptr());
  }
  EXPECT_LE(addresses.size(), 4);
}

TEST(DataLoader, HoldingAllOfAStepsBatchesMakesNoNewOnesLater) {
  const std::int64_t global_batch = 40L * world().size();
  DataLoader loader(world(), Numbers(5 * global_batch),
                    {.global_batch = global_batch, .micro_batch = 1, .prefetch = 2});
  // These keep a freed slot's address from being used again, without holding the slot.
  std::set<c10::weak_intrusive_ptr<c10::StorageImpl>> storages;
  for (auto& step : loader) {
    Tensors held;
    for (auto& batch : step) {
      held.push_back(batch["id"]);
      storages.insert(held.back().storage().getWeakStorageImpl());
    }
  }
  EXPECT_LE(storages.size(), 40 + 4);
}

TEST(DataLoader, FeedsTheEngineInItsDtypeWithSeedsThatFollowTheSample) {
  const Numbers dataset(60);
  Twins twins;
  DataLoader loader(world(), dataset,
                    {.global_batch = 6, .micro_batch = 1, .shuffle = false, .steps = 3});
  std::int64_t first = 0;
  for (auto& step : loader) {
    for (auto& batch : step) {
      twins.accumulate([&](const Pass& pass) {
        const auto expected = Numbers::row(first + pass.rank).unsqueeze(0).to(device(world()));
        pass.backward(score(pass.net.through(
            &pass.net == twins.plain.get() ? expected : read_on_device(batch["row"]))));
      });
      first += world().size();
    }
    twins.step();
  }

  const auto first_batch = [&](int workers, std::int64_t position) {
    DataLoader halves(
        world(), dataset,
        {.global_batch = 6, .shuffle = false, .workers = workers, .float_dtype = torch::kBFloat16});
    halves.seek(position);
    return *halves.begin()->begin();
  };
  const Batch batch = first_batch(2, 0);
  EXPECT_TRUE(batch["row"][0].cpu().equal(
      Numbers::row(batch["id"][0].item<std::int64_t>()).to(torch::kBFloat16)));
  EXPECT_TRUE(batch["seed"].equal(first_batch(0, 0)["seed"]));
  EXPECT_FALSE(batch["seed"].equal(first_batch(0, 60)["seed"]));
  EXPECT_TRUE(refuses([&] { batch["label"]; }, {"'label'", "'id', 'row', 'seed'"}));
}

TEST(DataLoader, ABadSampleIsNamedWhenItsTurnComes) {
  const int bad = 12 + (6 / world().size() * world().rank());
  DataLoader loader(world(), Numbers(60, bad), {.global_batch = 6, .shuffle = false});
  int good_steps = 0;
  EXPECT_TRUE(refuses(
      [&] {
        for (auto& step : loader) {
          step.begin();
          ++good_steps;
        }
      },
      {"sample " + std::to_string(bad), "a bad sample"}));
  EXPECT_EQ(good_steps, 2);
}

// Sample i has i % 5 rows of (i, i).
struct Ragged final : Dataset {
  std::int64_t size() const override { return 24; }
  std::vector<Field> fields() const override {
    return {{"id", {}, torch::kLong}, {.name = "pairs", .shape = {6, 2}, .padding = -1}};
  }
  void read(std::int64_t index, const Sample& sample) const override {
    sample.values<std::int64_t>("id")[0] = index;
    sample.set_length("pairs", index % 5);
    std::ranges::fill(sample.values<float>("pairs"), static_cast<float>(index));
  }
};

TEST(DataLoader, PadsAFieldToTheLongestSampleOfEachBatch) {
  for (const int micro_batch : {1, 2, 12}) {
    for (const auto dtype : {torch::kFloat, torch::kBFloat16}) {
      DataLoader loader(
          world(), Ragged(),
          {.global_batch = 12, .micro_batch = micro_batch, .steps = 8, .float_dtype = dtype});
      for (auto& step : loader) {
        for (auto& batch : step) {
          const auto ids = batch["id"].cpu().view({-1, 1, 1});
          const auto places = torch::arange((ids % 5).max().item()).view({1, -1, 1});
          const auto expected = torch::where(places < ids % 5, ids, -1).repeat({1, 1, 2});
          EXPECT_TRUE(read_on_device(batch["pairs"]).cpu().equal(expected.to(dtype)));
          EXPECT_TRUE(batch["pairs"].is_contiguous());
          EXPECT_TRUE(batch.lengths("pairs").equal(batch["id"] % 5));
          EXPECT_TRUE(refuses([&] { batch.lengths("id"); }, {"'id'", "no padding"}));
        }
      }
    }
  }
}

TEST(DataLoader, CollateAddsAndReplacesFieldsOfAnyShape) {
  const auto pack = [](Batch& batch) {
    batch.set("packed", batch["pairs"].masked_select(batch["pairs"] >= 0));
    batch.set("pairs", batch["pairs"].transpose(1, 2));
  };
  DataLoader loader(world(), Ragged(), {.global_batch = 6, .steps = 30, .collate = pack});
  std::vector<Batch> held;
  for (auto& step : loader) {
    const Batch batch = *step.begin();
    read_on_device(batch["packed"]);
    if (loader.position() % 18 == 0) held.push_back(batch);
  }
  ASSERT_EQ(held.size(), 10);
  for (const auto& batch : held) {
    const auto ids = batch["id"].cpu();
    EXPECT_TRUE(batch["packed"].cpu().equal(ids.repeat_interleave(ids % 5 * 2).to(torch::kFloat)));
    EXPECT_EQ(batch["pairs"].size(1), 2);
  }
  DataLoader failing(world(), Ragged(),
                     {.global_batch = 6, .collate = [](Batch& batch) { batch["absent"]; }});
  EXPECT_TRUE(refuses([&] { failing.begin()->begin(); }, {"collate", "'absent'"}));
}

TEST(Sample, RefusesAWrongTypeOrLength) {
  const auto fields = Ragged().fields();
  const Sample sample(fields, {torch::zeros({}, torch::kLong), torch::zeros({6, 2})}, 0);
  const auto& pairs = sample["pairs"];
  Ragged().read(3, sample);
  EXPECT_EQ(sample.length("pairs"), 3);
  EXPECT_TRUE(pairs.equal(torch::full({3, 2}, 3.0)));
  EXPECT_TRUE(refuses([&] { sample.values<float>("id"); }, {"'id'", "Long", "Float"}));
  EXPECT_TRUE(refuses([&] { sample.set_length("pairs", 7); }, {"7", "[6, 2]"}));
  EXPECT_TRUE(refuses([&] { sample.set_length("id", 1); }, {"fixed length"}));
  EXPECT_TRUE(refuses([&] { Sample(fields, {pairs, pairs}, 0); }, {"'id'", "shape and dtype"}));
}

TEST(DataLoader, RefusesBadOptionsAndRanksThatDiffer) {
  const Numbers dataset(60);
  EXPECT_TRUE(refuses([&] { DataLoader(world(), dataset, {}); }, {"global_batch is 0"}));
  EXPECT_TRUE(refuses([&] { DataLoader(world(), dataset, {.global_batch = 6, .prefetch = 0}); },
                      {"prefetch is 0"}));
  EXPECT_TRUE(refuses([&] { DataLoader(world(), Numbers(0), {.global_batch = 6}); }, {"empty"}));
  if (world().size() == 1) return;
  EXPECT_TRUE(refuses([&] { DataLoader(world(), dataset, {.global_batch = 7}); },
                      {"7 is not a multiple", "use 6 or"}));
  EXPECT_TRUE(refuses(
      [&] { DataLoader(world(), Numbers(world().rank() == 1 ? 61 : 60), {.global_batch = 6}); },
      {"rank 1 has a data set of 61 samples"}));
}

TEST(TokenDataset, SampleICoversTokensITToITPlusTAndSplitsFromTheEnd) {
  const Folder folder;
  const auto path = folder.write("text", "abcdefghijklmnop");
  const auto window = [](const TokenDataset& dataset, std::int64_t index) {
    const auto fields = dataset.fields();
    const auto both = torch::empty({2, 3}, torch::kLong);
    dataset.read(index, Sample(fields, {both[0], both[1]}, 0));
    return std::string(both.data_ptr<std::int64_t>(), both.data_ptr<std::int64_t>() + 6);
  };
  const TokenDataset dataset(path, {.seq_len = 3});
  EXPECT_EQ(dataset.size(), 5);
  EXPECT_EQ(window(dataset, 1), "defefg");
  const auto [training, validation] = dataset.split(0.4);
  EXPECT_EQ(training.size(), 3);
  EXPECT_EQ(validation.size(), 2);
  EXPECT_EQ(window(validation, 1), "mnonop");
  EXPECT_EQ(dataset.split(0.001).second.size(), 1);
  EXPECT_TRUE(refuses([&] { TokenDataset(path, {.seq_len = 16}); }, {"16 tokens, too few"}));
  EXPECT_TRUE(refuses([&] { TokenDataset(path, {.seq_len = 3, .vocab_size = 100}); },
                      {"token 100 at byte 3"}));
}

}  // namespace
}  // namespace tandem::test
