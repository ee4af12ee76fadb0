#include <torch/types.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <set>
#include <span>

#include "runtime/data/shard_bytes.h"
#include "support/errors.h"
#include "support/folder.h"
#include "support/numbers.h"
#include "tandem/collectives.h"
#include "tandem/data_loader.h"
#include "tandem/mixture.h"
#include "tandem/subset.h"
#include "tandem/tar_dataset.h"
#include "tandem/token_dataset.h"

namespace tandem::test {
namespace {

using detail::concat;
using Ids = std::vector<std::int64_t>;

// Ids from `first`, labelled modulo 3. Reading one of the `bad` throws.
struct Counted final : Dataset {
  Counted(std::int64_t from, std::int64_t many, std::set<std::int64_t> broken = {})
      : first(from), count(many), bad(std::move(broken)) {}

  std::int64_t size() const override { return count; }
  std::vector<Field> fields() const override {
    return {{"id", {}, torch::kLong}, {"seed", {}, torch::kLong}};
  }
  std::optional<std::int64_t> label(std::int64_t index) const override {
    return (first + index) % 3;
  }
  void read(std::int64_t index, const Sample& sample) const override {
    ++reads;
    lowest = std::min(lowest.load(), index);
    sample.values<std::int64_t>("id")[0] = first + index;
    sample.values<std::int64_t>("seed")[0] = static_cast<std::int64_t>(sample.seed() >> 2);
    if (bad.contains(index)) throw Error("'file", index, "' is cut off");
  }

  std::int64_t first;
  std::int64_t count;
  std::set<std::int64_t> bad;
  mutable std::atomic<int> reads = 0;
  mutable std::atomic<std::int64_t> lowest = 1 << 30;
};

template <typename... Arguments>
std::shared_ptr<const Dataset> counted(Arguments... arguments) {
  return std::make_shared<Counted>(arguments...);
}

// A field of all samples that count in one loop, in the global order.
Ids gathered(DataLoader& loader, const char* field = "id") {
  Ids all;
  for (auto& step : loader) {
    for (auto& batch : step) {
      const auto values = torch::zeros({world().size(), batch.size()}, batch[field].options());
      values[world().rank()] =
          (read_on_device(batch[field]) + 1) * batch.weights().to(torch::kLong);
      all_reduce(world(), values);
      const auto host = values.cpu();
      for (const auto value : std::span(host.data_ptr<std::int64_t>(), host.numel())) {
        if (value > 0) all.push_back(value - 1);
      }
    }
  }
  return all;
}

Ids one_loop(const Dataset& dataset, LoaderOptions options = {}, const char* field = "id") {
  options.global_batch = 12;
  options.last_batch = options.steps > 0 ? LastBatch::kWrap : LastBatch::kFill;
  DataLoader loader(world(), dataset, options);
  return gathered(loader, field);
}

Ids sorted(Ids ids) {
  std::ranges::sort(ids);
  return ids;
}

Ids range(std::int64_t first, std::int64_t end, std::int64_t step = 1) {
  Ids ids;
  for (auto id = first; id < end; id += step) ids.push_back(id);
  return ids;
}

auto order_of(const Dataset& dataset, LoaderOptions options = {}) {
  options.global_batch = 6;
  return DataLoader(world(), dataset, options).mark().order;
}

/// 101 ids in two shards of unequal size.
class Shards : public testing::Test {
 protected:
  Shards() {
    folder_.write("a.tar", numbered_shard(0, 30));
    folder_.write("b.tar", numbered_shard(30, 101));
  }
  std::shared_ptr<const Dataset> open(std::int64_t window = 10) const {
    const auto decode = [](const TarSample& stored, const Sample& sample) {
      sample.values<std::int64_t>("id")[0] = std::stoll(std::string(stored["txt"]));
      sample.values<std::int64_t>("seed")[0] = static_cast<std::int64_t>(sample.seed() >> 2);
    };
    return std::make_shared<TarDataset>(folder_.path(), Counted(0, 1).fields(), decode,
                                        TarOptions{.shuffle_window = window});
  }
  const Folder& folder() const { return folder_; }

 private:
  Folder folder_;
};

TEST_F(Shards, GiveEachSampleOnceInTheSameOrderAtAnyRanksAndThreads) {
  const auto ids = one_loop(*open());
  EXPECT_EQ(sorted(ids), range(0, 101));
  EXPECT_EQ(Ids(ids.begin(), ids.begin() + 6), (Ids{74, 76, 40, 35, 99, 44}))
      << "checkpoints rely on this order";
  for (const int workers : {0, 1, 4})
    EXPECT_EQ(one_loop(*open(), {.micro_batch = 2, .workers = workers}), ids);
  EXPECT_NE(one_loop(*open(), {.seed = 1}), ids);
  EXPECT_EQ(one_loop(*open(), {.shuffle = false}), range(0, 101));
  EXPECT_NE(order_of(*open(10)), order_of(*open(11)));
}

TEST_F(Shards, NameTheShardAndKeyOfASampleThatCannotBeDecoded) {
  folder().write("a.tar", tar_member("cat.jpg", "") + tar_end());
  const auto fields = open()->fields();
  const Sample sample(fields, {torch::zeros({}, torch::kLong), torch::zeros({}, torch::kLong)}, 0);
  EXPECT_TRUE(refuses([&] { open()->read(0, sample); }, {"'cat'", "a.tar", "no member 'txt'"}));
}

TEST_F(Shards, EveryOrderResumesAnywhereAndRepeatsItsSeedsWithOtherThreads) {
  const std::pair<std::shared_ptr<const Dataset>, std::vector<double>> cases[] = {
      {counted(0, 96), {}},
      {counted(0, 3), {1, 2, 3}},
      {open(), {}},
      {std::make_shared<Subset>(Subset::with_labels(open(), {1})), {}},
      {std::make_shared<Mixture>(std::vector{open(), counted(200, 7)}, std::vector{1.0, 2.0}), {}}};
  for (const auto& [dataset, weights] : cases) {
    LoaderOptions options = {.global_batch = 12,
                             .prefetch = 16,
                             .steps = 24,
                             .last_batch = LastBatch::kWrap,
                             .sample_weights = weights};
    const auto seeds = one_loop(*dataset, options, "seed");
    EXPECT_EQ(std::set(seeds.begin(), seeds.end()).size(), 288) << "new in each epoch";
    for (const char* field : {"id", "seed"}) {
      const auto unbroken = one_loop(*dataset, options, field);
      Ids pieced;
      std::int64_t position = 0;
      auto resumed = options;
      for (const int steps : {2, 3, 3, 9, 7}) {
        resumed.steps = steps;
        resumed.workers = steps % 3;
        DataLoader loader(world(), dataset, resumed);
        loader.seek(position);
        std::ranges::copy(gathered(loader, field), std::back_inserter(pieced));
        position = loader.position();
      }
      EXPECT_EQ(pieced, unbroken);
    }
  }
}

TEST(Position, IsResumedInTheMiddleOfALoopWithoutReadingWhatLiesBefore) {
  const LoaderOptions options = {.global_batch = 6, .shuffle = false, .workers = 0, .steps = 7};
  DataLoader first(world(), counted(0, 60), options);
  ++ ++first.begin();
  const Counted dataset(0, 60);
  DataLoader second(world(), dataset, options);
  second.resume(first.mark());
  EXPECT_EQ(gathered(second), range(18, 42));
  EXPECT_GE(dataset.lowest, 18);
}

TEST(Filler, IsNotCountedAtAnyNumberOfRanks) {
  for (const int micro_batch : {1, 3}) {
    DataLoader loader(world(), counted(0, 10),
                      {.global_batch = std::int64_t{3} * world().size(),
                       .micro_batch = micro_batch,
                       .last_batch = LastBatch::kFill});
    EXPECT_EQ(sorted(gathered(loader)), range(0, 10));
  }
}

TEST_F(Shards, ASubsetFiltersByLabelWithoutDecoding) {
  const auto dataset = std::make_shared<Counted>(0, 101);
  const auto ones = Subset::with_labels(dataset, {7, 1});
  EXPECT_EQ(dataset->reads, 0);
  EXPECT_EQ(ones.label(5), 1);
  EXPECT_EQ(sorted(one_loop(ones)), range(1, 101, 3));
  EXPECT_EQ(sorted(one_loop(Subset::with_labels(open(), {1}))), range(1, 101, 3));
  EXPECT_EQ(one_loop(Subset(dataset, {9, 2, 2}), {.shuffle = false}), (Ids{9, 2, 2}));
  const auto some = std::make_shared<Subset>(open(), Ids{90, 2, 31, 2, 60});
  EXPECT_EQ(sorted(one_loop(*some)), (Ids{2, 2, 31, 60, 90}));
  EXPECT_EQ(sorted(one_loop(Subset(some, {4, 0, 2}))), (Ids{31, 60, 90}));
  EXPECT_NE(order_of(Subset(dataset, range(0, 6))), order_of(Subset(dataset, range(1, 7))));
  EXPECT_TRUE(refuses([&] { Subset(dataset, {101}); }, {"101", "0 to 100"}));
  EXPECT_TRUE(refuses([&] { Subset::with_labels(dataset, {5}); }, {"no sample", "[5]"}));
  EXPECT_TRUE(
      refuses([] { Subset::with_labels(std::make_shared<Numbers>(3), {0}); }, {"no labels"}));
}

TEST(Mixture, KeepsItsSharesInEveryStepAndExhaustsASourceBeforeRepeatingIt) {
  const std::vector sources = {counted(0, 90), counted(100, 5), counted(200, 30)};
  const auto ids = one_loop(Mixture(sources, {0.75, 0, 0.25}), {.steps = 20});
  std::map<std::int64_t, Ids> by_source;
  for (std::size_t i = 0; i < ids.size(); ++i) {
    by_source[ids[i] / 100].push_back(ids[i]);
    if (i % 12 == 11) {
      EXPECT_NEAR(by_source[2].size(), (i + 1) / 4.0, 1);
    }
  }
  EXPECT_FALSE(by_source.contains(1));
  const Ids first_pass(by_source[0].begin(), by_source[0].begin() + 90);
  EXPECT_EQ(sorted(first_pass), range(0, 90));
  EXPECT_NE(first_pass, Ids(by_source[0].begin() + 90, by_source[0].end()));

  const auto plain = std::make_shared<Mixture>(std::vector{counted(0, 90), counted(90, 11)});
  EXPECT_EQ(sorted(one_loop(*plain)), range(0, 101));
  EXPECT_EQ(sorted(one_loop(Subset::with_labels(plain, {2}))), range(2, 101, 3));
  EXPECT_NE(order_of(Mixture(sources, {1, 1, 1})), order_of(Mixture(sources, {1, 1, 2})));
  EXPECT_TRUE(refuses([&] { Mixture(sources, {1, 2}); }, {"2 weights for 3"}));
  EXPECT_TRUE(refuses([&] { Mixture(sources, {1, -2, 1}); }, {"weights[1] is -2"}));
  EXPECT_TRUE(refuses([&] { Mixture({sources[0], std::make_shared<Numbers>(3)}); }, {"source 1"}));
}

TEST(Mixture, PadsToTheLongestLimitOfItsSources) {
  struct Ones final : Dataset {
    explicit Ones(std::int64_t most) : limit(most) {}
    std::int64_t size() const override { return 1; }
    std::vector<Field> fields() const override { return {{"x", {limit}, torch::kFloat, 0}}; }
    void read(std::int64_t /*index*/, const Sample& sample) const override {
      sample["x"].copy_(torch::ones({limit}));
    }
    std::int64_t limit;
  };
  const Mixture mixture({std::make_shared<Ones>(2), std::make_shared<Ones>(5)});
  const auto fields = mixture.fields();
  const Sample sample(fields, {torch::zeros({5})}, 0);
  mixture.read(0, sample);
  EXPECT_EQ(sample.length("x"), 2);
  mixture.read(1, sample);
  EXPECT_EQ(sample.length("x"), 5);
}

TEST(SampleWeights, GiveEachSampleItsOdds) {
  const auto ids = one_loop(Counted(0, 4), {.steps = 200, .sample_weights = {1, 0, 3, 4}});
  // Four standard deviations of 2,400 draws are at most 98.
  for (const auto& [id, expected] : {std::pair(0, 300), {2, 900}, {3, 1200}})
    EXPECT_NEAR(std::ranges::count(ids, id), expected, 98);
  EXPECT_EQ(std::ranges::count(ids, 1), 0);
  const Counted six(0, 6);
  EXPECT_NE(order_of(six, {.sample_weights = {1, 1, 1, 1, 1, 2}}),
            order_of(six, {.sample_weights = {1, 1, 1, 1, 2, 1}}));
  EXPECT_TRUE(refuses([&] { order_of(six, {.sample_weights = {1}}); }, {"1 sample_weights for 6"}));
  EXPECT_TRUE(refuses([&] { order_of(six, {.sample_weights = std::vector(6, 0.0)}); }, {"all 0"}));
}

TEST(BadSamples, AreSkippedAndCountedWithTheRanksInStep) {
  // Sample 0 also fills the last step, where it is not counted again.
  const Counted dataset(0, 25, {0, 1, 2, 14});
  for (const int workers : {0, 3}) {
    DataLoader loader(world(), dataset,
                      {.global_batch = 12,
                       .shuffle = workers > 0,
                       .workers = workers,
                       .last_batch = LastBatch::kFill,
                       .max_bad_samples = 4});
    auto good = range(3, 25);
    std::erase(good, 14);
    for (int epoch = 0; epoch < 3; ++epoch) EXPECT_EQ(sorted(gathered(loader)), good);
    for (auto& step : loader) {
      const auto ids = (*step.begin())["id"];
      EXPECT_FALSE((ids.lt(3) | ids.eq(14)).any().item<bool>()) << "good samples stand in";
    }
    const auto skipped = torch::full({1}, loader.skipped(), device(world()));
    all_reduce(world(), skipped);
    EXPECT_EQ(skipped.item<int>(), 16);
  }
}

TEST(BadSamples, BeyondTheCapStopTheJob) {
  const auto own = 12 / world().size() * world().rank();
  const auto first_batch = [](const Dataset& dataset, std::int64_t cap) {
    DataLoader(world(), dataset, {.global_batch = 12, .shuffle = false, .max_bad_samples = cap})
        .begin()
        ->begin();
  };
  const Counted dataset(0, 24, {own, own + 1, own + 3});
  EXPECT_TRUE(refuses([&] { first_batch(dataset, 0); }, {concat("'file", own, "' is cut off")}));
  EXPECT_TRUE(refuses([&] { first_batch(dataset, 2); },
                      {"2 that max_bad_samples", concat("'file", own + 3, "'")}));
  const auto all = range(0, 12);
  EXPECT_TRUE(refuses([&] { first_batch(Counted(0, 12, {all.begin(), all.end()}), 99); },
                      {"no good sample"}));
}

TEST(TokenShards, TellOtherDataApartOnRanksAndInCheckpoints) {
  const Folder folder;
  folder.write("train_00000.npy", numpy_file(range(0, 41)));
  folder.write("val_00000.npy", numpy_file(range(100, 141)));
  folder.write("tokens.json", "{}");
  const TokenDataset training(folder.path(), {.seq_len = 2});
  const auto validation = training.validation();
  if (!validation) FAIL() << "no validation data";
  EXPECT_FALSE(validation->validation());
  EXPECT_NE(order_of(training), order_of(*validation));
  EXPECT_NE(order_of(training.split(0.5).first), order_of(training.split(0.5).second));
  EXPECT_EQ(order_of(training).at("data set"), "20 samples of 2 tokens from 0 in c53d61fc0d150a68")
      << "checkpoints store it";

  const auto starts = [](Batch& batch) { batch.set("id", batch["tokens"].select(1, 0)); };
  const TokenDataset windowed(folder.path(), {.seq_len = 2, .shuffle_window = 4});
  EXPECT_EQ(sorted(one_loop(windowed.split(0.3).second, {.collate = starts})), range(28, 40, 2));
  if (world().size() == 1) return;
  EXPECT_TRUE(refuses([&] { order_of(is_last_rank() ? *validation : training); }, {"the data"}));
}

TEST(TokenShards, TheirFilesAreKnownThroughSubsetsAndMixtures) {
  const Folder folder;
  const auto open = [&](const char* name) {
    return std::make_shared<TokenDataset>(folder.write(name, numpy_file(range(0, 41))),
                                          TokenOptions{.seq_len = 2});
  };
  const auto files =
      Mixture({open("a.npy"), std::make_shared<Subset>(open("b.npy"), Ids{3})}).data_files();
  ASSERT_EQ(files.size(), 2);
  EXPECT_EQ(files[0].path, folder.path() / "a.npy");
  EXPECT_EQ(files[1].path, folder.path() / "b.npy");
}

}  // namespace
}  // namespace tandem::test
