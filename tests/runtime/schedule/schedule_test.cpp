#include "schedule/schedule.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "runtime/schedule/race_checker.h"
#include "schedule/layout.h"

namespace tandem::test {
namespace {

using namespace detail;  // NOLINT(google-build-using-namespace)
using Kind = Operation::Kind;
using testing::ElementsAre;

void forward(Schedule& schedule, const std::vector<int>& units, bool training = true) {
  for (const int unit : units) {
    schedule.begin_call(unit, training);
    schedule.end_call();
  }
}

void backward(Schedule& schedule, std::vector<int> calls, bool trains = true) {
  std::ranges::reverse(calls);
  schedule.begin_backward(calls, trains);
  for (const int unit : calls) schedule.next_gate(unit);
  schedule.end_backward();
}

void step(Schedule& schedule) {
  schedule.reduce_root();
  schedule.drain();
  schedule.sum_replicas();
  schedule.end_step();
  schedule.weights_changed();
}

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

// What the last of `steps` equal steps does.
Operations steady_step(int units, const std::vector<int>& calls, int steps = 2,
                       const ScheduleOptions& options = {}) {
  Schedule schedule(units, options);
  schedule.weights_changed();
  for (int i = 0; i < steps; ++i) {
    schedule.take();
    forward(schedule, calls);
    backward(schedule, calls);
    step(schedule);
  }
  return schedule.take();
}

struct Program {
  int units;
  ScheduleOptions options;
  Operations operations;
};

// Training as odd as the engine allows.
Program random_program(unsigned seed) {
  std::mt19937 random(seed);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  const int units = 1 + below(7);
  const ScheduleOptions options{.casts = below(2) == 0,
                                .weight_buffers = 2 + (below(2) * below(6)),
                                .packs = below(3) == 0,
                                .replicated = below(3) == 0,
                                .overlaps = below(8) > 0,
                                .in_place = below(4) == 0,
                                .single_rank = below(4) == 0};
  const auto some_calls = [&] {
    std::vector<int> calls(below(2) == 0 ? units : below(2 * units));
    std::iota(calls.begin(), calls.end(), 0);
    if (std::ssize(calls) != units) std::ranges::generate(calls, [&] { return below(units); });
    return calls;
  };

  Schedule schedule(units, options);
  schedule.weights_changed();
  for (int steps = 1 + below(4); steps > 0; --steps) {
    for (int unit = 0; unit <= units; ++unit)
      schedule.set_trained(unit, static_cast<Trained>(std::min(2, below(5))));
    if (below(4) == 0) {  // an edit
      schedule.drain();
      schedule.weights_changed(/*frozen_too=*/steps % 2 == 0);
    }
    std::vector<int> waiting;
    for (int actions = below(10); actions > 0; --actions) {
      const int action = below(8);
      const auto calls = some_calls();
      if (action == 0) forward(schedule, calls, false);
      if (action == 1) schedule.drain();
      if (action >= 2) forward(schedule, calls);
      if (action >= 3) waiting.insert(waiting.end(), calls.begin(), calls.end());
      if (action == 4) std::erase_if(waiting, [&](int) { return below(3) == 0; });
      if (action >= 4) backward(schedule, std::exchange(waiting, {}), below(10) > 0);
    }
    step(schedule);
  }
  return {units, options, schedule.take()};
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

TEST(RaceChecker, SeesFrozenWeightsThatAreStaleOrAnotherUnits) {
  for (const bool is_edited : {false, true}) {
    Schedule schedule(3, {});
    schedule.weights_changed();
    forward(schedule, {0, 1, 2});
    schedule.drain();
    schedule.weights_changed(is_edited);
    auto operations = schedule.take();
    EXPECT_EQ(find_fault(operations, 3, {}), std::nullopt);
    // The root's second gather, or that of unit 2, which takes the buffer of unit 0.
    std::find_if(operations.rbegin(), operations.rend(), [&](const Operation& each) {
      return each.kind == Kind::kGather && each.unit == (is_edited ? 3 : 2);
    })->keeps_frozen = true;
    EXPECT_THAT(find_fault(operations, 3, {}),
                testing::Optional(testing::HasSubstr("other frozen weights")));
  }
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
    const auto& [kind, lane, unit, buffer, signal, keeps_frozen] = operations[i];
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

TEST(RaceChecker, SeesBackwardOrTheUpdateMeetTheSumAcrossGroupsOfOne) {
  const ScheduleOptions options{.replicated = true, .single_rank = true};
  for (const Signal signal : {Signal::kFilled, Signal::kReduced}) {
    Schedule schedule(2, options);
    schedule.weights_changed();
    forward(schedule, {0, 1});
    backward(schedule, {0, 1});
    step(schedule);
    auto operations = schedule.take();
    EXPECT_EQ(find_fault(operations, 2, options), std::nullopt);
    std::erase_if(operations, [&](const Operation& each) {
      return each.kind == Kind::kWait && each.signal == signal;
    });
    EXPECT_THAT(find_fault(operations, 2, options),
                testing::Optional(testing::HasSubstr("races with")));
  }
}

class RandomPrograms : public testing::TestWithParam<unsigned> {};
INSTANTIATE_TEST_SUITE_P(First, RandomPrograms, testing::Values(0));
INSTANTIATE_TEST_SUITE_P(More, RandomPrograms, testing::Range(250U, 5000U, 250U));

TEST_P(RandomPrograms, HaveNoFault) {
  for (unsigned seed = GetParam(); seed < GetParam() + 250; ++seed) {
    const auto [units, options, operations] = random_program(seed);
    ASSERT_EQ(find_fault(operations, units, options), std::nullopt) << "seed " << seed;
    ASSERT_EQ(collectives_of(operations), collectives_of(random_program(seed).operations))
        << "seed " << seed;
  }
}

TEST(RaceChecker, SeesRanksThatIssueOtherCollectives) {
  EXPECT_NE(collectives_of(steady_step(4, {0, 2, 3})), collectives_of(steady_step(4, {0, 1, 3})));
}

// Each place in the schedule that waits, told apart by the event and by what comes after the wait.
struct WaitKind {
  Signal signal;
  Kind before;
  bool root;
};

class RaceCheckerWithout : public testing::TestWithParam<WaitKind> {};

TEST_P(RaceCheckerWithout, Objects) {
  const auto [signal, before, root] = GetParam();
  int objections = 0;
  for (unsigned seed = 0; seed < 300 && objections == 0; ++seed) {
    const auto [units, options, operations] = random_program(seed);
    Operations kept;
    for (auto operation = operations.begin(); operation != operations.end(); ++operation) {
      const auto next = std::find_if(operation, operations.end(),
                                     [](auto& each) { return each.kind != Kind::kWait; });
      if (operation->kind != Kind::kWait || operation->signal != signal || next->kind != before ||
          (operation->buffer == kRootBuffer) != root) {
        kept.push_back(*operation);
      }
    }
    const auto fault = find_fault(kept, units, options);
    objections += fault && fault->find("races with") != std::string::npos ? 1 : 0;
  }
  EXPECT_GT(objections, 0);
}

INSTANTIATE_TEST_SUITE_P(EachKindOfWait, RaceCheckerWithout,
                         testing::Values(WaitKind{Signal::kReady, Kind::kBind, false},
                                         WaitKind{Signal::kReady, Kind::kBind, true},
                                         WaitKind{Signal::kReady, Kind::kCast, false},
                                         WaitKind{Signal::kReady, Kind::kUnbind, false},
                                         WaitKind{Signal::kFree, Kind::kGather, false},
                                         WaitKind{Signal::kFree, Kind::kGather, true},
                                         WaitKind{Signal::kFilled, Kind::kReduce, false},
                                         WaitKind{Signal::kFilled, Kind::kReduceToShard, false},
                                         WaitKind{Signal::kFilled, Kind::kReduceToShard, true},
                                         WaitKind{Signal::kFilled, Kind::kSumReplicas, true},
                                         WaitKind{Signal::kReduced, Kind::kOpen, false},
                                         WaitKind{Signal::kReduced, Kind::kAccumulate, false},
                                         WaitKind{Signal::kReduced, Kind::kStore, false},
                                         WaitKind{Signal::kReduced, Kind::kUnbind, true}));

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
