// No schedule has a fault, and the checker would see one.
#include "runtime/schedule/race_checker.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <set>
#include <utility>

#include "runtime/schedule/passes.h"

namespace tandem::test {
namespace {

using namespace detail;  // NOLINT(google-build-using-namespace)
using namespace passes;  // NOLINT(google-build-using-namespace)
using Kind = Operation::Kind;

struct Program {
  int units;
  ScheduleOptions options;
  Operations operations;
};

// Training as odd as the engine allows. Ranks differ in their numbers of chunks.
Program random_program(unsigned seed, unsigned rank = 0) {
  std::mt19937 random(seed);
  std::mt19937 own(~seed - rank);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  const int units = 1 + below(7);
  ScheduleOptions options{.casts = below(2) == 0,
                          .weight_buffers = 2 + (below(2) * below(6)),
                          .packs = below(3) == 0,
                          .replicated = below(3) == 0,
                          .overlaps = below(8) > 0,
                          .in_place = below(4) == 0,
                          .single_rank = below(4) == 0,
                          .offloads = below(3) == 0,
                          .fp8 = below(3) == 0,
                          .rounds_gradients = below(3) == 0};
  options.casts = options.casts && !options.has_compute_shards();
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
      std::vector<int> written(below(3));
      std::ranges::generate(written, [&] { return below(units + 1); });
      schedule.weights_changed(/*frozen_too=*/steps % 2 == 0, written);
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
    std::vector<int> chunks(units + 1);
    std::ranges::generate(chunks, [&] { return static_cast<int>(own() % 4); });
    step(schedule, chunks, /*offload_passes=*/1 + (steps % 2));
  }
  return {units, options, schedule.take()};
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

// Two steps with all options of the state, on replicas.
constexpr ScheduleOptions kSmallState{
    .replicated = true, .offloads = true, .fp8 = true, .rounds_gradients = true};

Operations two_small_steps() {
  Schedule schedule(3, kSmallState);
  schedule.weights_changed();
  for (int i = 0; i < 2; ++i) {
    forward(schedule, {0, 1, 2});
    backward(schedule, {0, 1, 2});
    step(schedule);
  }
  forward(schedule, {0, 1, 2});
  return schedule.take();
}

TEST(RaceChecker, MissesNoSingleOperationOrWaitOfOffloadingFp8OrBf16Sums) {
  const auto operations = two_small_steps();
  ASSERT_EQ(find_fault(operations, 3, kSmallState), std::nullopt);
  const std::set kinds = {Kind::kSumReplicas, Kind::kWiden,    Kind::kRoundSum, Kind::kUpload,
                          Kind::kUpdateChunk, Kind::kDownload, Kind::kRefresh,  Kind::kFindMaxima,
                          Kind::kShareMaxima, Kind::kQuantize, Kind::kHostWait};
  std::set<Kind> dropped;
  for (std::ptrdiff_t i = 0; i < std::ssize(operations); ++i) {
    const auto& each = operations[i];
    const bool is_wait = each.kind == Kind::kWait;
    const auto next = is_wait ? operations[i + 1].kind : each.kind;
    if (!kinds.contains(next)) continue;
    auto fewer = operations;
    fewer.erase(fewer.begin() + i);
    EXPECT_THAT(find_fault(fewer, 3, kSmallState),
                testing::Optional(testing::HasSubstr(is_wait ? "races with" : " ")))
        << "operation " << i;
    dropped.insert(next);
  }
  EXPECT_EQ(dropped, kinds);
}

class RandomPrograms : public testing::TestWithParam<unsigned> {};
INSTANTIATE_TEST_SUITE_P(First, RandomPrograms, testing::Values(0));
INSTANTIATE_TEST_SUITE_P(More, RandomPrograms, testing::Range(250U, 5000U, 250U));

TEST_P(RandomPrograms, HaveNoFault) {
  for (unsigned seed = GetParam(); seed < GetParam() + 250; ++seed) {
    const auto [units, options, operations] = random_program(seed);
    ASSERT_EQ(find_fault(operations, units, options), std::nullopt) << "seed " << seed;
    ASSERT_EQ(collectives_of(operations), collectives_of(random_program(seed, 1).operations))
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

}  // namespace
}  // namespace tandem::test
