#include <cerrno>

#include "support/disk_faults.h"
#include "support/errors.h"
#include "support/shared_folder.h"
#include "support/trainer.h"

namespace tandem::test {
namespace {

class BestCheckpoint : public testing::Test {
 protected:
  /// Trains up to `step` and saves it. Returns the steps that are on the disk then.
  std::vector<int> save_at(Trainer& trainer, int step, bool is_best = false) const {
    trainer.train_to(step);
    if (is_best) {
      trainer.checkpoints.save_best(step);
    } else {
      trainer.checkpoints.save(step);
    }
    trainer.checkpoints.wait();
    std::vector<int> steps;
    for (const auto& name : folder.names()) {
      if (name.starts_with("step-")) steps.push_back(std::stoi(name.substr(5)));
    }
    return steps;
  }

  SharedFolder folder;
};

TEST_F(BestCheckpoint, OutlastsPruningAndJobsUntilNoOtherRefersToIt) {
  {
    Trainer first(folder.path());
    save_at(first, 1);
    EXPECT_EQ(first.checkpoints.best_step(), std::nullopt);
    save_at(first, 2, true);
    save_at(first, 3);
    EXPECT_THAT(save_at(first, 4), testing::ElementsAre(2, 3, 4));
  }
  Trainer second(folder.path());
  second.checkpoints.resume();
  EXPECT_EQ(second.checkpoints.best_step(), 2);
  EXPECT_THAT(save_at(second, 5), testing::ElementsAre(2, 4, 5));
  EXPECT_THAT(save_at(second, 6, true), testing::ElementsAre(2, 5, 6));
  EXPECT_THAT(save_at(second, 7), testing::ElementsAre(6, 7));
}

TEST_F(BestCheckpoint, GivesItsWeightsBackButNoRunGoesOnFromThem) {
  Trainer trainer(folder.path());
  auto& checkpoints = trainer.checkpoints;
  const auto load_best = [&] { return checkpoints.resume({.weights_only = true, .best = true}); };
  EXPECT_TRUE(refuses(load_best, {"no checkpoint"}));
  save_at(trainer, 1);
  EXPECT_TRUE(refuses(load_best, {"has no best checkpoint"}));
  save_at(trainer, 2, true);
  const auto best = trainer.evaluate();
  save_at(trainer, 4);
  const auto last = trainer.evaluate();
  EXPECT_TRUE(refuses([&] { checkpoints.resume({.best = true}); }, {"needs weights_only"}));
  EXPECT_EQ(load_best(), 2);
  EXPECT_TRUE(trainer.evaluate().equal(best));
  EXPECT_TRUE(refuses([&] { checkpoints.save(5); }, {"call resume first"}));
  EXPECT_EQ(checkpoints.resume(), 4);
  EXPECT_TRUE(trainer.evaluate().equal(last));

  folder.change([](const Folder& own) { own.write("step-00000002/rank-00000.safetensors", "x"); });
  EXPECT_TRUE(refuses(load_best, {"step-00000002", "damaged"}));
}

TEST_F(BestCheckpoint, StaysTheEarlierOneIfItsSaveFails) {
  Trainer trainer(folder.path(), {.checkpoints = {.keep = 1}});
  save_at(trainer, 1, true);
  {
    const DiskHook hook([](const std::string&, const std::string& path) {
      return path.ends_with(".safetensors") ? ENOSPC : 0;
    });
    EXPECT_TRUE(refuses([&] { save_at(trainer, 2, true); }, {"step 2 was not saved"}));
  }
  EXPECT_EQ(trainer.checkpoints.best_step(), 1);
  EXPECT_THAT(save_at(trainer, 3), testing::ElementsAre(1, 3));
}

}  // namespace
}  // namespace tandem::test
