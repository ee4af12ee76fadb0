// Saves that read state where it is: offloaded state, and any for which a snapshot has no room.
#include <malloc.h>

#include <atomic>
#include <cerrno>
#include <optional>
#include <stdexcept>
#include <thread>

#include "runtime/checkpoint/no_room.h"
#include "runtime/checkpoint/state_options.h"
#include "support/disk_faults.h"
#include "support/errors.h"
#include "tandem/weights.h"

namespace tandem::test::state_options {
namespace {

using namespace std::chrono_literals;

/// Holds back every write of this process until a while after `open_soon`, then fails it with
/// `error`.
class SlowDisk {
 public:
  explicit SlowDisk(int error = 0)
      : hook_([this, error](const std::string& call, const std::string&) {
          while (call == "pwrite" && !is_open_) std::this_thread::sleep_for(1ms);
          return call == "pwrite" ? error : 0;
        }) {}

  void open_soon() {
    opener_ = std::jthread([this] {
      std::this_thread::sleep_for(200ms);
      is_open_ = true;
    });
  }

 private:
  std::atomic<bool> is_open_ = false;
  DiskHook hook_;
  std::jthread opener_;
};

TEST_F(StateOptions, WhateverChangesOffloadedStateWaitsForItsWriter) {
  const auto first = save_two_steps("first", choice(false));
  const auto expected = state_in(first);
  const auto earlier = folder.path() / "earlier";
  const auto exported = folder.path() / "export";
  {
    SavedModel run(earlier, choice(false), {.seed = 1});
    run.train(1);
    run.checkpoints.save(1);
    export_weights(run.engine, exported);
  }
  SavedModel run(folder.path() / "run", choice(true));
  Checkpoints others(world(), earlier);
  run.track(others);
  const std::function<void()> changes[] = {
      [&] { run.train(1); },
      [&] { run.engine.edit(run.net, [](const std::string&, Tensor& each) { each.zero_(); }); },
      [&] { run.engine.edit_slices([&] { run.engine.parameters()[0].zero_(); }); },
      [&] { import_weights(run.engine, exported); }, [&] { others.resume(); }};
  int step = 2;
  for (const auto& change : changes) {
    run.checkpoints.resume({.from = first});
    SlowDisk disk;
    run.checkpoints.save(++step);
    run.evaluate();  // would hang if the save were not in the background
    disk.open_soon();
    change();
    run.checkpoints.wait();
    EXPECT_TRUE(
        identical(state_in(folder.path() / "run" / detail::concat("step-0000000", step)), expected))
        << "change " << step - 3;
  }
}

TEST_F(StateOptions, AFailedOrAbandonedSaveHoldsNothingBack) {
  Model unbroken(choice(true));
  unbroken.train(3);
  Model run(choice(true));
  run.train(1);
  {
    Checkpoints checkpoints(world(), folder.path() / "failed");
    run.track(checkpoints);
    SlowDisk disk(is_last_rank() ? ENOSPC : 0);
    checkpoints.save(1);
    disk.open_soon();
    run.train(1);
    EXPECT_TRUE(refuses([&] { checkpoints.wait(); }, {"step 1 was not saved", "No space left"}));
  }
  std::optional<SlowDisk> disk;
  const auto abandon = [&] {
    Checkpoints checkpoints(world(), folder.path() / "abandoned");
    run.track(checkpoints);
    disk.emplace();
    checkpoints.save(2);
    disk->open_soon();
    throw std::runtime_error("the cause");
  };
  EXPECT_TRUE(refuses<std::runtime_error>(abandon, {"the cause"}));
  run.train(1);
  EXPECT_TRUE(identical(run.weights(), unbroken.weights()));
}

TEST_F(StateOptions, TheEngineAndTheOptimizerMayGoWhileTheyAreWritten) {
  const auto expected = state_in(save_two_steps("first", choice(false)));
  Checkpoints checkpoints(world(), folder.path() / "run");
  auto run = std::make_unique<Model>(choice(true));
  run->train(2);
  run->track(checkpoints);
  SlowDisk disk;
  checkpoints.save(2);
  run.reset();
  const Model heir(choice(true), {.seed = 1});  // would get the memory, had that been freed
  disk.open_soon();
  checkpoints.wait();
  EXPECT_TRUE(identical(state_in(folder.path() / "run/step-00000002"), expected));
}

TEST_F(StateOptions, ARankWithoutRoomForASnapshotWaitsAndWritesTheSameBytes) {
  for (const bool offloads : {false, true}) {
    const auto save = [&](const std::string& name, bool has_room) {
      const auto place = folder.path() / detail::concat(name, offloads);
      Model run(choice(offloads, at::kBFloat16));
      run.train(1);
      std::optional<NoRoom> no_room;
      if (!has_room) no_room.emplace();
      Checkpoints checkpoints(world(), place);
      run.track(checkpoints);
      const auto table = torch::arange(6.0).view({2, 3}).t();
      std::string text = "before";
      std::string empty;
      checkpoints.track("table", table);
      checkpoints.track("text", text);
      checkpoints.track("empty", empty);
      SlowDisk disk;
      disk.open_soon();
      testing::internal::CaptureStderr();
      checkpoints.save(1);
      table.zero_();
      text = "after";
      run.train(1);
      checkpoints.save(2);
      checkpoints.wait();
      const auto log = testing::internal::GetCapturedStderr();
      EXPECT_EQ(log.find("for a snapshot") == std::string::npos, has_room) << log;
      EXPECT_EQ(log.find("for a snapshot"), log.rfind("for a snapshot")) << log;
      return own_part(place);
    };
    const auto usual = save("usual", true);
    EXPECT_TRUE(save("short", !is_last_rank()) == usual);
  }
}

TEST_F(StateOptions, ASaveWithoutASnapshotFailsLikeAnyOther) {
  const NoRoom no_room;
  SavedModel run(folder.path(), choice(false));
  {
    SlowDisk disk(is_last_rank() ? ENOSPC : 0);
    disk.open_soon();
    run.checkpoints.save(1);
    EXPECT_TRUE(
        refuses([&] { run.checkpoints.wait(); }, {"step 1 was not saved", "No space left"}));
  }
  run.checkpoints.save(1);
  EXPECT_EQ(run.checkpoints.resume(), 1);
}

std::int64_t heap_in_use() {
  return static_cast<std::int64_t>(mallinfo2().uordblks + mallinfo2().hblkhd);
}

/// How far the heap grows above its present size during `action`, as a thread sees it.
std::int64_t heap_growth(const std::function<void()>& action) {
  const auto before = heap_in_use();
  std::int64_t peak = before;
  {
    const std::jthread sampler([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(100us))
        peak = std::max(peak, heap_in_use());
    });
    action();
  }
  return std::max(peak, heap_in_use()) - before;
}

TEST_F(StateOptions, NeitherSavingNorResumingTakesASecondCopyOfOffloadedState) {
  if (world().device_kind() != DeviceKind::kCpu)
    GTEST_SKIP() << "the heap lacks a GPU's pinned memory, and holds the doubles' transfers";
  constexpr std::int64_t kSliceBytes = 16 << 20;
  constexpr std::int64_t kPiece = 6 << 20;  // one that is read from a file, and small change
  const ModelOptions large{.root = kSliceBytes / 4 * world().size()};
  for (const bool offloads : {false, true}) {
    const auto place = folder.path() / (offloads ? "offloaded" : "resident");
    auto options = choice(offloads);
    options.offload_chunk = 1 << 20;
    Model run(options, large);
    run.train(1);
    std::optional<Checkpoints> checkpoints;
    const auto saving = heap_growth([&] {
      run.track(checkpoints.emplace(world(), place));
      checkpoints->save(1);
      checkpoints->wait();
    });
    if (!offloads) {
      EXPECT_GT(saving, 2 * kSliceBytes) << "the measure must see a copy";
      continue;
    }
    EXPECT_LT(saving, 1 << 20);
    EXPECT_LT(heap_growth([&] { checkpoints->resume(); }), kPiece) << "over live state";
    checkpoints.reset();
    Model later(options, large);
    later.track(checkpoints.emplace(world(), place));
    EXPECT_LT(heap_growth([&] { checkpoints->resume(); }), kPiece);
    EXPECT_TRUE(identical(later.weights(), run.weights()));
  }
}

}  // namespace
}  // namespace tandem::test::state_options
