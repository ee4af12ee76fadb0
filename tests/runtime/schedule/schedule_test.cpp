#include "schedule/schedule.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <string>

#include "runtime/schedule/passes.h"
#include "runtime/schedule/race_checker.h"
#include "schedule/layout.h"
#include "tandem/error.h"

namespace tandem::test {
namespace {

using namespace detail;  // NOLINT(google-build-using-namespace)
using namespace passes;  // NOLINT(google-build-using-namespace)
using Kind = Operation::Kind;
using testing::ElementsAre;

// The units, or buffers, of one kind of operation; the root's aside.
std::vector<int> listed(const Operations& operations, Kind kind,
                        int Operation::* field = &Operation::unit) {
  std::vector<int> values;
  for (const auto& operation : operations) {
    if (operation.kind == kind && operation.buffer != kRootBuffer)
      values.push_back(operation.*field);
  }
  return values;
}

TEST(Schedule, OneMicroBatchThroughLUnitsMakes2LMinus2Gathers) {
  for (int units = 2; units < 10; ++units) {
    std::vector<int> calls(units);
    std::iota(calls.begin(), calls.end(), 0);
    const auto operations = steady_step(units, calls);
    EXPECT_EQ(listed(operations, Kind::kGather).size(), (2 * units) - 2);
    EXPECT_EQ(listed(operations, Kind::kReduceToShard).size(), units);
  }
}

// The units whose frozen weights are gathered, the root among them.
std::vector<int> frozen_gathers(const Operations& operations) {
  std::vector<int> units;
  for (const auto& operation : operations) {
    if (operation.kind == Kind::kGather && !operation.keeps_frozen) units.push_back(operation.unit);
  }
  return units;
}

TEST(Schedule, FrozenWeightsStayInTheirBufferUntilAnotherUnitOrAnEditComes) {
  EXPECT_THAT(frozen_gathers(steady_step(4, {0, 1, 2, 3}, 3, {.weight_buffers = 4})),
              ElementsAre());
  EXPECT_THAT(frozen_gathers(steady_step(4, {0, 1, 2, 3}, 3)), testing::Not(testing::Contains(4)));

  Schedule schedule(2, {});
  schedule.weights_changed();
  forward(schedule, {0, 1});
  schedule.drain();
  schedule.take();
  schedule.weights_changed(/*frozen_too=*/true);
  forward(schedule, {0, 1});
  EXPECT_THAT(frozen_gathers(schedule.take()), ElementsAre(2, 0, 1));
}

TEST(Schedule, BuffersAlternate) {
  const auto operations = steady_step(5, {0, 1, 2, 3, 4});
  EXPECT_THAT(listed(operations, Kind::kBind, &Operation::buffer),
              ElementsAre(1, 2, 1, 2, 1, 1, 2, 1, 2, 1));
  EXPECT_THAT(listed(operations, Kind::kOpen, &Operation::buffer), ElementsAre(2, 1, 2, 1, 2));
}

TEST(Schedule, TheNextGatherIsQueuedBeforeEachUnitRunsInBothDirections) {
  std::vector<int> gathered_by_then;
  int last_gather = -1;
  for (const auto& operation : steady_step(5, {0, 1, 2, 3, 4})) {
    if (operation.buffer == kRootBuffer) continue;
    if (operation.kind == Kind::kGather) last_gather = operation.unit;
    if (operation.kind == Kind::kBind) gathered_by_then.push_back(last_gather);
  }
  EXPECT_THAT(gathered_by_then, ElementsAre(1, 2, 3, 4, 4, 4, 2, 1, 0, 0));
}

TEST(Schedule, LearnsTheOrderOfThePreviousStep) {
  EXPECT_THAT(listed(steady_step(6, {5, 0, 2, 3}, 1), Kind::kGather),
              ElementsAre(5, 1, 2, 3, 4, 2, 0, 5, 5));
  EXPECT_THAT(listed(steady_step(6, {5, 0, 2, 3}, 2), Kind::kGather),
              ElementsAre(0, 2, 3, 0, 5, 5));
}

TEST(Schedule, ConsecutiveCallsShareAGatherAndAReduction) {
  const auto operations = steady_step(4, {0, 1, 1, 1, 2, 3});
  EXPECT_THAT(listed(operations, Kind::kGather), ElementsAre(1, 2, 3, 1, 0, 0));
  EXPECT_THAT(listed(operations, Kind::kOpen), ElementsAre(3, 2, 1, 0));
}

TEST(Schedule, MoreBuffersAreFilledFurtherAheadAndStayThroughTheTurn) {
  const std::vector calls = {0, 1, 2, 3, 4, 5};
  for (const int buffers : {2, 3, 4, 6, 100}) {
    auto operations = steady_step(6, calls, 2, {.weight_buffers = buffers});
    EXPECT_EQ(listed(operations, Kind::kGather).size(), 12 - std::min(buffers, 6));
    operations.erase(std::ranges::find(operations, Kind::kBind, &Operation::kind),
                     operations.end());
    EXPECT_EQ(listed(operations, Kind::kGather).back(), std::min(buffers, 6) - 1);
  }
}

TEST(Schedule, WithABufferForEachUnitMicroBatchesShareOneGatherAndOneSumAcrossGroups) {
  Schedule schedule(4, {.weight_buffers = 4, .replicated = true});
  schedule.weights_changed();
  for (int micro = 0; micro < 3; ++micro) {
    forward(schedule, {0, 1, 2, 3});
    backward(schedule, {0, 1, 2, 3});
  }
  step(schedule);
  const auto operations = schedule.take();
  EXPECT_THAT(listed(operations, Kind::kGather), ElementsAre(0, 1, 2, 3, 0));
  EXPECT_EQ(std::ranges::count(operations, Kind::kSumReplicas, &Operation::kind), 5);
}

TEST(Schedule, WithoutOverlapComputeWaitsForEachTransferAtOnce) {
  const auto operations = steady_step(4, {0, 1, 2, 3}, 2, {.overlaps = false});
  for (std::size_t i = 0; i < operations.size(); ++i) {
    const auto& [kind, lane, unit, buffer, signal, keeps_frozen, chunk] = operations[i];
    if (kind != Kind::kRecord || lane != Lane::kCommunication) continue;
    EXPECT_EQ(operations.at(i + 1), (Operation{Kind::kWait, Lane::kCompute, -1, buffer, signal}));
  }
}

TEST(Schedule, ASingleRankCastsEachUnitAsItIsNeededIntoOneBufferFewer) {
  const std::vector calls = {0, 1, 2, 3};
  const auto with = [&](int buffers) {
    return steady_step(4, calls, 2,
                       {.casts = true, .weight_buffers = buffers, .single_rank = true});
  };
  EXPECT_THAT(listed(with(2), Kind::kCast), ElementsAre(1, 2, 3, 2, 1, 0, 0));
  EXPECT_THAT(listed(with(2), Kind::kBind, &Operation::buffer), testing::Each(1));
  EXPECT_THAT(listed(with(3), Kind::kCast), ElementsAre(1, 2, 3, 1, 0, 0));
  EXPECT_THAT(listed(with(4), Kind::kCast), ElementsAre(1, 2, 3, 0));
}

TEST(Schedule, AWorldOfOneRankInFp32UsesNoBufferAndNoEvent) {
  const auto operations = steady_step(3, {0, 1, 2}, 2, {.single_rank = true});
  for (const auto& operation : operations) {
    EXPECT_THAT(operation.kind, testing::AnyOf(Kind::kBind, Kind::kUnbind, Kind::kOpen,
                                               Kind::kClose, Kind::kUpdate));
    EXPECT_EQ(operation.buffer, operation.unit == 3 ? kRootBuffer : kNoBuffer);
  }
  EXPECT_THAT(listed(operations, Kind::kOpen), ElementsAre(2, 1, 0));
}

std::ptrdiff_t count_of(const Operations& operations, Kind kind) {
  return std::ranges::count(operations, kind, &Operation::kind);
}

TEST(Schedule, ChunksTakeTurnsInThreeBuffersWithUploadsAheadOfTheUpdates) {
  for (const bool overlaps : {true, false}) {
    Schedule schedule(2, {.overlaps = overlaps, .offloads = true});
    schedule.update_offloaded({3, 0, 2});
    std::string order;
    for (const auto& each : schedule.take()) {
      const auto place = concat(each.unit, '.', each.chunk, '@', each.buffer, ' ');
      if (each.kind == Kind::kUpload) order += "up" + place;
      if (each.kind == Kind::kDownload) order += "down" + place;
      if (each.kind == Kind::kHostWait) order += "wait";
    }
    EXPECT_EQ(order, overlaps ? "up0.0@0 up0.1@1 up0.2@2 down0.0@0 up2.0@0 down0.1@1 up2.1@1 "
                                "down0.2@2 down2.0@0 down2.1@1 wait"
                              : "up0.0@0 down0.0@0 up0.1@1 down0.1@1 up0.2@2 down0.2@2 up2.0@0 "
                                "down2.0@0 up2.1@1 down2.1@1 wait");
  }
}

TEST(Schedule, ARankWithoutChunksWaitsLikeTheOthers) {
  const ScheduleOptions options{.offloads = true};
  Schedule schedule(2, options);
  schedule.weights_changed();
  step(schedule, {0, 0, 0});
  const auto operations = schedule.take();
  EXPECT_EQ(find_fault(operations, 2, options), std::nullopt);
  EXPECT_EQ(count_of(operations, Kind::kHostWait), 1);
}

TEST(Schedule, AnEditRefreshesOnlyItsUnits) {
  const ScheduleOptions options{.offloads = true, .fp8 = true};
  Schedule schedule(4, options);
  schedule.weights_changed();
  schedule.drain();
  schedule.weights_changed(/*frozen_too=*/true, {1, 3});
  forward(schedule, {0, 1, 2, 3});
  const auto operations = schedule.take();
  EXPECT_EQ(find_fault(operations, 4, options), std::nullopt);
  EXPECT_THAT(listed(operations, Kind::kRefresh), ElementsAre(0, 1, 2, 3, 4, 1, 3));
}

TEST(Schedule, WeightsAreCastToFp8OnceInAStepOfManyMicroBatches) {
  for (const bool single_rank : {false, true}) {
    for (const bool offloads : {false, true}) {
      Schedule schedule(4, {.single_rank = single_rank, .offloads = offloads, .fp8 = true});
      schedule.weights_changed();
      schedule.take();
      for (int micro = 0; micro < 3; ++micro) {
        forward(schedule, {0, 1, 2, 3});
        backward(schedule, {0, 1, 2, 3});
      }
      step(schedule);
      const auto operations = schedule.take();
      EXPECT_EQ(count_of(operations, Kind::kCast), 0);
      EXPECT_EQ(count_of(operations, Kind::kRefresh), offloads ? 0 : 5);
      EXPECT_EQ(count_of(operations, Kind::kShareMaxima), single_rank ? 0 : 1);
      EXPECT_EQ(count_of(operations, Kind::kQuantize), 1);
    }
  }
}

TEST(Schedule, ASingleRankWithBf16GradientsStoresThemFromOneBuffer) {
  const ScheduleOptions options{.single_rank = true, .rounds_gradients = true};
  const auto operations = steady_step(3, {0, 1, 2, 0}, 2, options);
  EXPECT_THAT(listed(operations, Kind::kOpen, &Operation::buffer), ElementsAre(1, 1, 1, 1));
  EXPECT_THAT(listed(operations, Kind::kStore), ElementsAre(0, 2, 1));
  EXPECT_THAT(listed(operations, Kind::kAccumulate), ElementsAre(0));
  EXPECT_EQ(count_of(operations, Kind::kWait), 0);
}

TEST(Layout, RanksOwnEveryElementOnceAndEverythingIsAligned) {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    std::vector<Layout::Request> requests(random() % 6);
    for (auto& request : requests)
      request = {static_cast<std::int64_t>(random() % 300), random() % 4 == 0 ? 4 : 2};
    const int ranks = 1 + static_cast<int>(random() % 5);
    std::vector<std::int64_t> owned(requests.size());
    for (int rank = 0; rank < ranks; ++rank) {
      const Layout layout(requests, rank, ranks);
      EXPECT_EQ(layout.shard_length * ranks, layout.length);
      for (const auto& segment : layout.segments) EXPECT_EQ(segment.part % kAlignment, 0);
      for (std::size_t i = 0; i < requests.size(); ++i) {
        const auto& slot = layout.slots[i];
        EXPECT_EQ(slot.start % kAlignment, 0);
        EXPECT_LE(slot.byte_start + (slot.count * requests[i].width), layout.bytes);
        EXPECT_LE(slot.shard_start + slot.end - slot.begin, layout.shard_length);
        EXPECT_EQ(std::exchange(owned[i], slot.end), slot.begin);
      }
    }
    for (std::size_t i = 0; i < requests.size(); ++i) EXPECT_EQ(owned[i], requests[i].count);
  }
}

}  // namespace
}  // namespace tandem::test
