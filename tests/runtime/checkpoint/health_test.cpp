// Which checkpoints stay, for made-up losses, and where other outputs may go.
#include "checkpoint/health.h"

#include <gmock/gmock.h>

#include <cmath>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/folder_lock.h"
#include "checkpoint/retention.h"
#include "engine/step_result.h"
#include "support/errors.h"
#include "support/folder.h"
#include "tandem/trace.h"

namespace tandem::test {
namespace {

namespace fs = std::filesystem;
using detail::EngineRecord;
using detail::Health;
using detail::LossHistory;
using detail::Manifest;
using detail::StepResult;
using testing::ElementsAre;
using Curve = std::function<double(int step)>;

StepResult with_loss(double loss) {
  return {.loss = loss, .weight = 1, .loss_scale = 1, .not_finite = std::isfinite(loss) ? 0. : 1.};
}

double falling(int step) { return 2 + (4 * std::exp(-step / 10.0)); }
Curve constant(double loss) {
  return [loss](int) { return loss; };
}

/// Jobs whose checkpoints are only manifests.
class Pruning : public testing::Test {
 protected:
  /// Starts the next job, with the records that the newest checkpoint has.
  void resume(std::optional<int> keep = std::nullopt) {
    retention = detail::Retention(checkpoints, keep);
    retention.inherit(paths());
    for (auto& [name, record] : records)
      record = EngineRecord::of(detail::StoredCheckpoint(paths().front()).manifest(), name);
  }
  /// Saves every tenth step. `others` are the losses of further engines.
  void train_to(int last, const Curve& curve, const std::map<std::string, Curve>& others = {}) {
    while (step < last) {
      records["model"].history.add(with_loss(curve(++step)));
      for (const auto& [name, other] : others) records[name].history.add(with_loss(other(step)));
      if (step % 10 == 0) save();
    }
  }
  void save() {
    Manifest manifest{.keep = retention.keep()};
    for (const auto& [name, record] : records) manifest.engines[name] = record.texts();
    commit(manifest);
    retention.prune();
  }
  void commit(Manifest manifest) {
    manifest.step = step;
    manifest.ranks = 1;
    manifest.files[Manifest::part_name(0)] = {0, "0"};
    checkpoints.commit(folder.write("draft/manifest.json", manifest.text()).parent_path(), step);
  }
  void add_without_records(int count) {
    for (int i = 0; i < count; ++i) {
      step += 10;
      commit({});
    }
    records["model"];
  }

  detail::Paths paths() const { return detail::paths_of(checkpoints.list()); }
  std::vector<std::int64_t> saved() const {
    std::vector<std::int64_t> steps;
    for (const auto& item : checkpoints.list()) steps.insert(steps.begin(), item.step);
    return steps;
  }
  std::string last_healthy() const { return Health::of(paths()).last_healthy.filename(); }

  Folder folder;
  detail::CheckpointFolder checkpoints{folder.path()};
  detail::Retention retention{checkpoints, std::nullopt};
  std::map<std::string, EngineRecord> records;
  int step = 0;
};

TEST_F(Pruning, KeepsTheLastHealthyCheckpointAcrossJobsUntilTheRunRecovers) {
  train_to(50, falling);
  EXPECT_THAT(saved(), ElementsAre(40, 50));
  train_to(55, falling);
  for (const double ruined : {300., std::nan(""), falling(0), 2.5}) {
    train_to(step / 10 * 10 + 30, constant(ruined));
    EXPECT_THAT(saved(), ElementsAre(50, step - 10, step)) << ruined;
    EXPECT_EQ(last_healthy(), "step-00000050") << ruined;
    resume();
  }
  train_to(200, falling);
  EXPECT_THAT(saved(), ElementsAre(190, 200));
}

TEST_F(Pruning, DoesNotTrustACheckpointWhoseLastUpdateNoLossReflects) {
  train_to(50, falling);
  train_to(80, constant(300));
  EXPECT_THAT(saved(), ElementsAre(40, 70, 80));
}

TEST_F(Pruning, KeepsASecondCheckpointOnlyWhileTheWeightsOfTheOnlyOneAreInDoubt) {
  retention = detail::Retention(checkpoints, 1);
  const auto train_with_norm = [&](double norm) {
    records["model"].weight_norm = norm;
    train_to(step + 10, falling);
  };
  train_with_norm(10);
  train_with_norm(15);
  EXPECT_THAT(saved(), ElementsAre(20));
  train_with_norm(40);
  EXPECT_THAT(saved(), ElementsAre(20, 30));
  EXPECT_EQ(last_healthy(), "");
  train_with_norm(41);
  EXPECT_THAT(saved(), ElementsAre(40));
  train_with_norm(INFINITY);
  save();
  EXPECT_THAT(saved(), ElementsAre(40, 50));
  EXPECT_EQ(last_healthy(), "step-00000040");
}

TEST_F(Pruning, DoesNotFollowASlowDivergence) {
  train_to(100, falling);
  train_to(400, [](int at) { return 2 + (0.006 * (at - 100)); });
  EXPECT_THAT(saved(), ElementsAre(130, 390, 400));
}

TEST_F(Pruning, IsNotFooledByAnEasyBatch) {
  train_to(55, falling);
  train_to(120, [](int at) { return at % 10 == 1 && at > 70 ? 0 : 6; });
  EXPECT_THAT(saved(), ElementsAre(50, 110, 120));
}

TEST_F(Pruning, IsNotFooledByAnEasyBatchBeforeItKnowsTheNoise) {
  add_without_records(2);
  resume();
  train_to(90, [](int at) { return at == 21 || at == 26 ? 2 : 6; });
  EXPECT_THAT(saved(), ElementsAre(20, 80, 90));
  EXPECT_EQ(last_healthy(), "step-00000020");
}

TEST_F(Pruning, GoesBackToAnOnlyCheckpointWhoseLastLossWasNoisy) {
  retention = detail::Retention(checkpoints, 1);
  for (; step < 59; ++step) records["model"].history.add(with_loss(2));
  train_to(60, constant(2.1));
  ASSERT_FALSE(records["model"].history.ends_well());
  train_to(90, [](int at) { return at == 61 ? 2 : 300; });
  EXPECT_EQ(last_healthy(), "step-00000060");
}

TEST_F(Pruning, KeepsTheOldestOfARunThatWasNeverHealthy) {
  train_to(40, [](int at) { return at == 1 ? 6 : 300; });
  EXPECT_THAT(saved(), ElementsAre(10, 30, 40));
  EXPECT_THAT(Health::of(paths()).advice(), testing::HasSubstr("no healthy checkpoint"));
}

TEST_F(Pruning, KeepsAFallbackForEachEngineThatNeedsOne) {
  records["frozen"];
  train_to(100, [](int at) { return at < 75 ? falling(at) : 300; },
           {{"critic", [](int at) { return at < 45 ? falling(at) : 300; }}});
  EXPECT_THAT(saved(), ElementsAre(40, 70, 90, 100));
  EXPECT_EQ(last_healthy(), "step-00000040");
}

TEST_F(Pruning, RatesACheckpointWithoutARecordByTheFirstLossAfterIt) {
  add_without_records(2);
  resume();
  train_to(60, [](int at) { return at == 21 ? 2 : 6; });
  EXPECT_THAT(saved(), ElementsAre(20, 50, 60));
  EXPECT_EQ(last_healthy(), "step-00000020");
  train_to(80, constant(2));
  EXPECT_THAT(saved(), ElementsAre(70, 80));
}

TEST_F(Pruning, LeavesMoreThanTwoCheckpointsWithoutARecordUntilItIsTold) {
  add_without_records(3);
  for (const int last : {60, 70}) {
    resume();
    train_to(last, falling);
    EXPECT_THAT(saved(), ElementsAre(10, 20, 30, last - 10, last));
  }
  resume(2);
  train_to(80, falling);
  EXPECT_THAT(saved(), ElementsAre(70, 80));
}

/// The shares of steps that were not good, and after which the run counted as diverged.
std::pair<double, double> alarms(LossHistory& history, int steps, const Curve& curve) {
  int doubts = 0;
  int divergences = 0;
  for (int step = 0; step < steps; ++step) {
    history.add(with_loss(curve(step)));
    doubts += history.ends_well() ? 0 : 1;
    divergences += history.has_diverged() ? 1 : 0;
  }
  return {doubts / static_cast<double>(steps), divergences / static_cast<double>(steps)};
}

TEST(LossHistory, TellsNoiseFromRuinWhateverTheScaleAndSignOfTheLosses) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto uniform = [&] { return (static_cast<double>(random()) + 0.5) / 4294967296.0; };
  const auto normal = [&] { return 2 * (uniform() + uniform() + uniform() - 1.5); };
  const struct {
    const char* name;
    Curve healthy;
    double ruined;
    double most_doubts = 0.02;
  } cases[] = {
      {"a language model", [&](int at) { return falling(at) + (0.05 * normal()); }, 3},
      {"small batches", [&](int at) { return falling(at) + (0.4 * normal()); }, 6},
      {"fine-tuning", [&](int) { return 1.5 + (0.1 * normal()); }, 3},
      {"negative", [&](int at) { return falling(at) - 50 + (0.1 * normal()); }, -44},
      {"about zero", [&](int at) { return falling(at) - 2 + (0.01 * normal()); }, 0.5},
      {"towards zero", [&](int at) { return std::exp((-at / 20.0) + (0.5 * normal())); }, 0.1},
      {"a long tail", [&](int at) { return -falling(at) * std::log(uniform()) / 4; }, 6, 0.15}};
  for (const auto& [name, healthy, ruined, most_doubts] : cases) {
    double doubts = 0;
    constexpr int kRuns = 10;
    for (int run = 0; run < kRuns; ++run) {
      LossHistory history;
      alarms(history, 100, healthy);
      const auto later =
          alarms(history, 3000, [&, &curve = healthy](int at) { return curve(at + 100); });
      doubts += later.first / kRuns;
      EXPECT_EQ(later.second, 0) << name;
      EXPECT_EQ(alarms(history, 20, constant(ruined)).first, 1) << name;
      EXPECT_TRUE(history.has_diverged()) << name;
    }
    EXPECT_LT(doubts, most_doubts) << name;
  }
}

TEST(LossHistory, TakesNeitherEmptyStepsNorTheSearchForALossScaleForDivergence) {
  LossHistory history;
  for (int i = 0; i < 20; ++i) history.add({.loss = NAN, .not_finite = 1, .empty = 1});
  for (int i = 0; i < 20; ++i) history.add({.loss = 3, .loss_scale = 64, .not_finite = 1});
  EXPECT_TRUE(history.skipped_all());
  EXPECT_FALSE(history.has_diverged());
  history.add(with_loss(3));
  EXPECT_FALSE(history.skipped_all());
  EXPECT_TRUE(history.ends_well());
}

TEST(LossHistory, StartsFromAnotherLevelAfterAReset) {
  LossHistory history;
  alarms(history, 100, falling);
  history.reset_baseline();
  EXPECT_EQ(alarms(history, 100, constant(5)).first, 0);
}

TEST(Outputs, GoIntoNoCheckpointUnderAnySpelling) {
  const Folder folder;
  const auto& root = folder.path();
  folder.write("run/step-00000001/rank-00000.safetensors", "x");
  folder.write("best/rank-00000.safetensors", "x");
  const detail::FolderLock lock(root / "run");
  fs::create_symlink("run/step-00000001", root / "link");
  fs::create_symlink(root / "run/step-00000002/trace", root / "dangling");
  for (const char* path : {"run/step-00000001/files/new", "best/new", "run/lock", "link/new",
                           "dangling", "new/../link/../step-00000003/"}) {
    EXPECT_TRUE(refuses([&] { Trace::check_path(root / path); }, {"a run's checkpoints"})) << path;
  }
  for (const char* path : {"run/trace", "exports/step-00000001/trace", "link/../trace", "lock"})
    EXPECT_NO_THROW(Trace::check_path(root / path)) << path;
}

TEST(Outputs, ReplaceOnlyTheirOwnKind) {
  const Folder folder;
  fs::create_hard_link(folder.write("data", "text"), folder.path() / "other name");
  for (const char* path : {"data", "other name", "new/../data"})
    EXPECT_TRUE(refuses([&] { Trace::check_path(folder.path() / path); }, {"would be lost"}))
        << path;
  for (const char* content : {"", R"({"displayTimeUnit":"ms","traceEvents":[]})"})
    EXPECT_NO_THROW(Trace::check_path(folder.write("trace", content)));
}

}  // namespace
}  // namespace tandem::test
