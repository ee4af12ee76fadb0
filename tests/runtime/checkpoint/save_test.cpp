#include <malloc.h>
#include <torch/optim/lbfgs.h>

#include <atomic>
#include <cerrno>
#include <thread>

#include "checkpoint/staging.h"
#include "checkpoint/stored.h"
#include "support/disk_faults.h"
#include "support/errors.h"
#include "support/shared_folder.h"
#include "support/tensor_memory.h"
#include "support/trainer.h"
#include "tandem/collectives.h"
#include "tandem/optim.h"
#include "tandem/weights.h"

namespace tandem::test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using testing::ElementsAre;

class Save : public testing::Test {
 protected:
  SharedFolder folder;
};

TEST_F(Save, HoldsItsOwnStepHoweverSlowTheDisk) {
  std::map<int, Tensors> states;
  Trainer trainer(folder.path(), {.checkpoints = {.keep = 0}});
  std::atomic<bool> may_write = false;
  const DiskHook hook([&](const std::string&, const std::string&) {
    while (!may_write) std::this_thread::sleep_for(1ms);
    return 0;
  });
  for (const int step : {0, 1, 2}) {
    states[step] = trainer.state();
    may_write = false;
    trainer.checkpoints.save(step);
    trainer.train_to(step + 1);  // would hang if the save were not in the background
    may_write = true;
    trainer.checkpoints.wait();
  }
  for (const auto& [step, state] : states) {
    const SharedFolder other;
    Trainer later(other.path());
    later.checkpoints.resume({.from = folder.path() / ("step-0000000" + std::to_string(step))});
    EXPECT_TRUE(identical(later.state(), state));
  }
}

TEST_F(Save, IsCommittedWithoutAnotherCall) {
  Trainer trainer(folder.path());
  trainer.checkpoints.save(7);
  for (int i = 0; i < 6000 && !fs::exists(folder.path() / "step-00000007"); ++i)
    std::this_thread::sleep_for(10ms);
  EXPECT_NO_THROW(detail::StoredCheckpoint(folder.path() / "step-00000007").verify());
}

TEST_F(Save, IsDurableBeforeItIsNamedAndNamedBeforeOthersArePruned) {
  Trainer trainer(folder.path(), {.checkpoints = {.keep = 1}});
  trainer.checkpoints.save(1);
  trainer.checkpoints.wait();
  std::vector<std::string> calls;
  const DiskHook hook([&](const std::string& call, const fs::path& path) {
    std::string name = path == folder.path() ? "folder" : path.filename().string();
    if (name.starts_with(".tandem-draft"))
      name = name.ends_with("step-00000001") ? "away" : "draft";
    if (call == "fsync" && is_last_rank() && name.starts_with("rank-")) {
      std::this_thread::sleep_for(200ms);
      EXPECT_FALSE(fs::exists(folder.path() / "step-00000002"));
    }
    if (call != "pwrite") calls.push_back(call == "unlinkat" ? call : call + " " + name);
    return 0;
  });
  trainer.checkpoints.save(2);
  trainer.checkpoints.wait();
  EXPECT_THAT(folder.names(), ElementsAre("lock", "step-00000002"));
  calls.erase(calls.begin(),
              std::ranges::find(calls, "fsync " + detail::Manifest::part_name(world().rank())));
  calls.erase(std::ranges::find(calls, "unlinkat"), calls.end());
  if (world().rank() > 0) {
    EXPECT_EQ(calls.size(), 1);
    return;
  }
  EXPECT_THAT(calls,
              ElementsAre("fsync rank-00000.safetensors", "fsync manifest.json", "fsync draft",
                          "rename step-00000002", "fsync folder", "rename away", "fsync folder"));
}

TEST_F(Save, AWriteErrorReachesAllRanksAndCostsNoCheckpoint) {
  Trainer trainer(folder.path(), {.checkpoints = {.keep = 1, .files = {{"note", "text"}}}});
  trainer.checkpoints.save(1);
  trainer.checkpoints.wait();
  const auto last = detail::Manifest::part_name(world().size() - 1);
  const std::pair<std::string, std::string> faults[] = {{"pwrite", last},
                                                        {"fsync", last},
                                                        {"pwrite", "note"},
                                                        {"fsync", "manifest.json"},
                                                        {"rename", "step-00000002"}};
  for (const auto& fault : faults) {
    const DiskHook hook([&](const std::string& call, const std::string& path) {
      return call == fault.first && path.ends_with(fault.second) ? ENOSPC : 0;
    });
    trainer.checkpoints.save(2);
    const auto notice = [&] {
      if (fault.first == "fsync") return trainer.checkpoints.save(3);
      if (fault.first == "rename") return trainer.checkpoints.wait();
      for (int i = 0; i < 60'000 && !trainer.checkpoints.stop_requested(); ++i)
        std::this_thread::sleep_for(1ms);
    };
    EXPECT_TRUE(refuses(notice, {"step 2 was not saved", fault.second, "No space left"}));
    EXPECT_THAT(folder.names(), ElementsAre("lock", "step-00000001"));
  }
  EXPECT_EQ(trainer.checkpoints.resume(), 1);
  trainer.checkpoints.save(2);
  trainer.checkpoints.wait();
  EXPECT_THAT(folder.names(), ElementsAre("lock", "step-00000002"));
}

TEST_F(Save, ReplacesTheSameStepAndLeavesOtherFilesAlone) {
  folder.change([](const Folder& own) {
    for (const auto* name : {"step-00000001-best/a", "step-1/a", "notes", ".tandem-draft-old/a"})
      own.write(name, "x");
  });
  Trainer trainer(folder.path());
  for (const int step : {1, 2, 3, 3}) {
    trainer.loss_sum += 1;
    trainer.checkpoints.save(step);
  }
  trainer.loss_sum = 0;
  trainer.checkpoints.resume();
  EXPECT_EQ(trainer.loss_sum, 4);
  EXPECT_THAT(folder.names(), ElementsAre("lock", "notes", "step-00000001-best", "step-00000002",
                                          "step-00000003.2", "step-1"));
}

TEST_F(Save, RefusesWhatWouldLoseSomething) {
  {
    Trainer trainer(folder.path());
    auto& checkpoints = trainer.checkpoints;
    checkpoints.save(5);
    EXPECT_TRUE(refuses([&] { checkpoints.save(4); }, {"step 4", "5 or more"}));
    EXPECT_TRUE(refuses([&] { checkpoints.track("steps", trainer.steps); }, {"tracked already"}));
    EXPECT_TRUE(refuses([&] { checkpoints.track("a/b", trainer.steps); }, {"slash"}));
    EXPECT_TRUE(refuses([&] { checkpoints.track("head", (*trainer.net)["head"]); },
                        {"engine's parameter"}));
    AdamW stranger({torch::ones({1})});
    EXPECT_TRUE(refuses([&] { checkpoints.track("other", stranger); }, {"track the engine first"}));
    torch::optim::LBFGS unknown(trainer.engine.parameters());
    EXPECT_TRUE(refuses([&] { checkpoints.track("other", unknown); }, {"LBFGS", "unknown"}));
    trainer.between_micro_batches = [&] {
      EXPECT_TRUE(refuses([&] { checkpoints.save(6); }, {"between backward and step"}));
    };
    trainer.train_to(1);
    if (world().size() > 1) {
      EXPECT_TRUE(refuses([&] { checkpoints.save(is_last_rank() ? 7 : 6); }, {"step 6", "step 7"}));
    }
  }
  Trainer trainer(folder.path());
  EXPECT_TRUE(refuses([&] { trainer.checkpoints.save(9); }, {"earlier run", "resume"}));
}

TEST_F(Save, KeepsTensorsThatLieAcrossBlocksOfHostMemory) {
  constexpr auto kBlock = detail::Staging::kLargestBlock;
  const auto options = torch::device(device(world()));
  const Tensors tensors = {torch::randn({(kBlock / 8 / 3) + 5, 3}, options.dtype(at::kDouble)).t(),
                           torch::randn({3}, options), torch::empty({0, 2}, options),
                           torch::randint(256, {kBlock + 1}, options.dtype(at::kByte))};
  Checkpoints checkpoints(world(), folder.path());
  Tensors saved;
  for (const auto& tensor : tensors) {
    checkpoints.track(std::to_string(saved.size()), tensor);
    saved.push_back(tensor.clone());
    checkpoints.save(std::ssize(saved));  // each needs more room than the last
  }
  for (const auto& tensor : tensors) tensor.zero_();
  checkpoints.resume();
  EXPECT_TRUE(identical(tensors, saved));
}

TEST_F(Save, TenSavesAndAnExportNeedAShardAndNoMore) {
  constexpr std::int64_t kLarge = 3 << 20;
  Trainer trainer(folder.path() / "checkpoints",
                  {.change_model = [](Net& net) { net.add("large", {kLarge}); },
                   .checkpoints = {.pin_ahead = false}});
  trainer.train_to(1);
  const auto in_use = [] {
    return static_cast<std::int64_t>(mallinfo2().uordblks + mallinfo2().hblkhd);
  };
  const auto at_start = in_use();
  std::int64_t after_first = 0;
  const auto saving = measure_tensors([&] {
    for (int step = 0; step < 10; ++step) {
      trainer.checkpoints.save(step);
      trainer.checkpoints.wait();
      if (step == 0) after_first = in_use();
    }
  });
  EXPECT_LT(saving.peak, 1 << 16);
  EXPECT_LT(after_first - at_start, (4 * kLarge / world().size()) + (1 << 20));
  EXPECT_LT(in_use() - after_first, 1 << 20);
  // One piece of a million elements is staged at a time.
  const auto piece = (4 << 20) + (1 << 16);
  EXPECT_LT(measure_tensors([&] { export_weights(trainer.engine, folder.path() / "export"); }).peak,
            piece);
  EXPECT_LT(measure_tensors([&] { trainer.checkpoints.resume(); }).peak, piece);
}

}  // namespace
}  // namespace tandem::test
