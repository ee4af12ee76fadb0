// The Trainer's loop on the CUDA doubles, which know what the host has waited for.
#include <csignal>
#include <numeric>
#include <thread>

#include "doubles/device_model.h"
#include "runtime/train/training.h"
#include "support/errors.h"
#include "support/watch.h"
#include "world_state.h"

namespace tandem::test::trainer_on_a_gpu {
namespace {

using std::chrono::milliseconds;
using testing::ElementsAre;
using Clock = std::chrono::steady_clock;

constexpr int kCompute = 0;  // the doubles' number for that stream

/// With --out, the third step is traced.
class RunOnAGpu : public Training {
 protected:
  RunOnAGpu() { flags.steps = 9; }

  int run(const std::function<void(train::Metrics&)>& on_validation = {}) {
    train::Trainer trainer(world(), flags, {Numbers(600)}, {.items = "rows"});
    const auto net = make_net(trainer);
    trainer.engine().attach(*net);
    Watch watch(trainer.engine());
    watch.before = before_operation;
    const auto accumulate = [&](Step& step) {
      at_start(static_cast<int>(trainer.step()));
      for (auto& batch : step) {
        const auto loss = score(net->through(batch["row"]));
        if (records) trainer.record("own", loss.detach());
        trainer.engine().backward(loss, static_cast<double>(trainer.step()));
      }
    };
    return trainer.fit_manually(*net, accumulate, {.on_validation = on_validation});
  }

  bool records = false;
  std::function<void(int step)> at_start = [](int) {};
  std::function<void(const detail::Operation&)> before_operation;
};

/// With and without a moving average and a metric of the program's own.
class RunOnAGpuWith : public RunOnAGpu, public testing::WithParamInterface<bool> {};
INSTANTIATE_TEST_SUITE_P(Extras, RunOnAGpuWith, testing::Bool());

TEST_P(RunOnAGpuWith, NeverWaitsForTheStepThatItHasJustQueued) {
  // On more ranks, issuing the sum of the metrics polls, which the doubles cannot tell from a wait.
  records = GetParam() && world().size() == 1;
  flags.ema = GetParam() ? 0.9 : 0;
  void* const communication = world().state()->backend().communication_stream().handle;
  const auto transfers = [&] {
    const auto lock = doubles::lock_model();
    return doubles::use_stream(communication, "a test").queued;
  };
  // The host also learns of finished work by polling, as it issues collectives. So from the last
  // operation of a step to the start of the next, it knows only what it has waited for since.
  VectorClock known;
  std::uint64_t engines_transfers = 0;
  before_operation = [&](const detail::Operation& operation) {
    if (operation.kind != detail::Operation::Kind::kBind || operation.buffer != detail::kRootBuffer)
      return;
    engines_transfers = transfers();
    merge(known, std::exchange(doubles::host_clock(), {}));
  };

  std::uint64_t first_work = 0;
  std::vector<int> awaited;
  std::vector<std::size_t> reported;
  at_start = [&](int step) {
    // The result of a collective on the device would be read by a wait that the doubles miss.
    const bool has_more_transfers = transfers() != engines_transfers;
    if (step > 1 && (doubles::host_clock()[kCompute] >= first_work || has_more_transfers))
      awaited.push_back(step - 1);
    merge(doubles::host_clock(), known);
    reported.push_back(written("step").size());
    compute_touches(&first_work, 1, true, "a step's first work");
    const auto lock = doubles::lock_model();
    first_work = doubles::use_stream(nullptr, "a test").clock[kCompute];
  };
  EXPECT_EQ(run(), 0);
  merge(doubles::host_clock(), known);
  EXPECT_THAT(awaited, ElementsAre(2, 3)) << "at both ends of the trace, and nowhere else";
  EXPECT_THAT(reported, ElementsAre(0, 0, 2, 3, 3, 4, 5, 6, 7));
}

TEST_F(RunOnAGpu, WritesEachStepsOwnFiguresInOrderAndBeforeItsCheckpoint) {
  flags.eval_every = 5;
  flags.save_every = 7;
  flags.steps = 11;
  std::vector<std::size_t> reported;
  at_start = [&](int) { reported.push_back(written("step").size()); };
  double validations = 0;
  EXPECT_EQ(run([&](auto& metrics) { metrics.emplace_back("count", ++validations); }), 0);
  EXPECT_THAT(reported, ElementsAre(0, 0, 2, 3, 3, 5, 5, 7, 7, 8, 10));
  EXPECT_THAT(written("val_count"), ElementsAre(1, 2, 3));
  const auto steps = written("step");
  const auto rates = written("rows_per_s");
  const auto times = written("step_ms");
  ASSERT_EQ(steps.size(), 11);
  for (int i = 0; i < 11; ++i) {
    EXPECT_EQ(steps[i], i + 1);
    EXPECT_NEAR(rates[i] * times[i] / 1000, (i + 1) * world().size(), 1e-6) << "its weight";
  }
}

TEST_F(RunOnAGpu, ChargesEachStepItsOwnTimeAndNoneThatOfAValidation) {
  constexpr milliseconds kPause(200);
  flags.eval_every = 6;
  flags.no_save = true;
  at_start = [&](int step) {
    std::this_thread::sleep_for(kPause * (step == 5 || step == 9 ? 1 : 0));
  };
  const auto start = Clock::now();
  run([&](auto& metrics) {
    std::this_thread::sleep_for(kPause);
    metrics.emplace_back("loss", 1.0);
  });
  const std::chrono::duration<double, std::milli> without_validations =
      Clock::now() - start - (2 * kPause);
  const auto times = written("step_ms");
  if (world().rank() != 0) return;
  ASSERT_EQ(times.size(), 9);
  EXPECT_GE(times[4], kPause.count());
  EXPECT_GE(times[8], kPause.count());
  EXPECT_LE(std::reduce(times.begin(), times.end()), without_validations.count());
}

TEST_F(RunOnAGpu, ReportsTheLastStepWithoutAValidationOrASave) {
  flags.no_save = true;
  run();
  EXPECT_EQ(written("step").size(), 9);
}

TEST_F(RunOnAGpu, ReportsTheStepBeforeOneThatThrows) {
  at_start = [](int step) {
    if (step == 6) throw Error("the first cause");
  };
  flags.no_save = true;
  EXPECT_TRUE(refuses([&] { run(); }, {"the first cause"}));
  EXPECT_THAT(written("step"), ElementsAre(1, 2, 3, 4, 5));
}

TEST_F(RunOnAGpu, ReportsTheStepAtWhichItIsPreempted) {
  at_start = [](int step) {
    if (step == 6 && is_last_rank()) std::raise(SIGUSR1);
  };
  EXPECT_EQ(run(), kPreemptedStatus);
  EXPECT_THAT(written("step"), ElementsAre(1, 2, 3, 4, 5, 6));
}

}  // namespace
}  // namespace tandem::test::trainer_on_a_gpu
