#include "tandem/train/ema.h"

#include <gmock/gmock.h>
#include <torch/utils.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <thread>

#include "device/host_memory.h"
#include "support/disk_faults.h"
#include "support/errors.h"
#include "support/net.h"
#include "support/shared_folder.h"
#include "tandem/optim.h"

namespace tandem::test {
namespace {

/// A sharded net with a parameter in the root, a frozen one and buffers. Its steps are the same on
/// every rank, so its weights do not depend on their number.
struct AveragedRun {
  explicit AveragedRun(const EngineOptions& options = {})
      : engine(world(), options), net(&engine, false, options.compute_dtype) {
    torch::manual_seed(1);
    net.add("head", {kWidth, kWidth});
    net.add("frozen", {kWidth}).set_requires_grad(false);
    net.register_buffer("mask", torch::tensor({0.1F, -INFINITY}));
    net.register_buffer("statistic", torch::zeros({}));
    net.fill(3);
    engine.attach(net);
    optimizer = std::make_unique<AdamW>(engine.parameters(), AdamWOptions{.lr = 0.05});
  }

  Tensor output() {
    const auto rows = torch::arange(2 * kWidth).sin().view({2, kWidth});
    return net.through(rows.to(engine.device(), engine.compute_dtype())).mm(net["head"]);
  }
  StepStats step(double factor = 1) {
    net["statistic"].add_(1);
    engine.backward(score(output()) * factor);
    return engine.step(*optimizer);
  }
  /// Copies of this rank's slices, and then of the buffers.
  Tensors values() {
    Tensors all = engine.parameters();
    for (const auto& buffer : net.buffers()) all.push_back(buffer);
    for (auto& each : all) each = each.detach().clone();
    return all;
  }
  Tensors values(train::Ema& ema) {
    Tensors all;
    ema.with_average([&] { all = values(); });
    return all;
  }

  Engine engine;
  Net net;
  std::unique_ptr<AdamW> optimizer;
};

TEST(Ema, FollowsItsFormulaWithAndWithoutWarmUp) {
  for (const bool warmup : {false, true}) {
    AveragedRun run;
    train::Ema ema(run.engine, run.net, {.decay = 0.3, .warmup = warmup});
    Tensors expected;
    for (int n = 0; n < 5; ++n) {
      ema.update(run.step());
      const double decay = warmup ? std::min(0.3, (1.0 + n) / (10 + n)) : 0.3;
      const auto now = run.values();
      if (n == 0) expected = now;
      for (std::size_t i = 0; i < now.size(); ++i)
        expected[i] = (expected[i].to(torch::kDouble) * decay) + (now[i] * (1 - decay));
    }
    const auto actual = run.values(ema);
    for (std::size_t i = 0; i < actual.size(); ++i)
      EXPECT_TRUE(actual[i].to(torch::kDouble).allclose(expected[i], 1e-6, 1e-6)) << i;
    EXPECT_FALSE(identical(actual, run.values()));
    EXPECT_EQ(ema.updates(), 5);
  }
}

TEST(Ema, ASkippedStepLeavesItAlone) {
  AveragedRun run;
  train::Ema ema(run.engine, run.net, {.decay = 0.5});
  ema.update(run.step());
  ema.update(run.step());
  const auto before = run.values(ema);
  run.net["statistic"].fill_(NAN);
  const auto stats = run.step(is_last_rank() ? NAN : 1);
  ema.update(stats);
  EXPECT_TRUE(stats.skipped());
  EXPECT_TRUE(identical(run.values(ema), before));
  EXPECT_EQ(ema.updates(), 2);
}

TEST(Ema, ForwardUsesTheAverageAndTrainingGoesOnToTheBit) {
  const EngineOptions cases[] = {{}, {.compute_dtype = torch::kBFloat16, .shard_size = 1}};
  for (const auto& options : cases) {
    const auto weights_after = [&](bool looks) {
      AveragedRun run(options);
      train::Ema ema(run.engine, run.net, {.decay = 0.9, .warmup = false});
      const auto output = [&] {
        const torch::NoGradGuard no_grad;
        return run.output();
      };
      for (int i = 0; i < 3; ++i) {
        ema.update(run.step());
        if (!looks) continue;
        const auto own = output();
        ema.with_average([&] { EXPECT_EQ(output().equal(own), i == 0); });
      }
      return run.values();
    };
    EXPECT_TRUE(identical(weights_after(true), weights_after(false)));
  }
}

constexpr EngineOptions kSmallerStates[] = {
    {.offload = Offload::kOptimizer},
    {.compute_dtype = torch::kBFloat16, .state_dtype = torch::kBFloat16},
    {.offload = Offload::kOptimizer, .state_dtype = torch::kBFloat16}};

TEST(Ema, AccumulatesInFp32WhatIsTooSmallForBf16) {
  for (const auto& options : kSmallerStates) {
    AveragedRun run(options);
    train::Ema ema(run.engine, run.net, {.decay = 0.999, .warmup = false, .buffers = false});
    const auto stats = run.step();
    const auto fill = [&](double value) {
      run.engine.edit_slices([&] {
        for (const auto& slice : run.engine.parameters()) slice.fill_(value);
      });
    };
    fill(-1);
    ema.update(stats);
    fill(-2);
    // Each moves it by an eighth of a bf16 step at most. Swaps in between must lose none of that.
    for (int i = 0; i < 100; ++i) {
      ema.update(stats);
      if (i % 3 == 0) ema.with_average([] {});
    }
    const auto head = run.values(ema)[0];
    const auto expected = torch::full_like(head, std::pow(0.999, 100) - 2);
    EXPECT_TRUE(head.allclose(expected, 1e-5, 0)) << head;
  }
}

TEST(Ema, SwappingRestoresSmallerStatesExactly) {
  for (const auto& options : kSmallerStates) {
    const auto results = [&](bool looks) {
      AveragedRun run(options);
      train::Ema ema(run.engine, run.net, {.decay = 0.9, .warmup = false});
      for (int i = 0; i < 4; ++i) {
        ema.update(run.step());
        if (looks) ema.with_average([] {});
      }
      return std::pair(run.values(), run.values(ema));
    };
    const auto [weights, average] = results(false);
    const auto [swapped_weights, swapped_average] = results(true);
    EXPECT_TRUE(identical(swapped_weights, weights));
    EXPECT_TRUE(identical(swapped_average, average));
    EXPECT_FALSE(identical(average, weights));
  }
}

TEST(Ema, OfOffloadedSlicesIsOnTheHostAndWaitsForItsWriter) {
  const SharedFolder folder;
  AveragedRun run({.offload = Offload::kOptimizer});
  const auto& host = detail::HostMemory::of(*world().state());
  const auto before = host.allocated();
  train::Ema ema(run.engine, run.net, {.decay = 0.5, .buffers = false});
  EXPECT_EQ(host.allocated() - before, ema.bytes());
  Checkpoints checkpoints(world(), folder.path());
  checkpoints.track("model", run.engine);
  ema.track(checkpoints);
  ema.update(run.step());
  const auto stats = run.step();
  const auto saved = run.values(ema);
  const DiskHook slow([](const std::string& call, const std::string&) {
    if (call == "pwrite") std::this_thread::sleep_for(std::chrono::milliseconds(5));
    return 0;
  });
  for (const bool swaps : {false, true}) {
    checkpoints.save(2);
    swaps ? ema.swap() : ema.update(stats);
    checkpoints.wait();
    if (swaps) ema.swap();
    checkpoints.resume();
    EXPECT_TRUE(identical(run.values(ema), saved));
  }
}

TEST(Ema, BeforeItsFirstUpdateItIsTheModel) {
  AveragedRun run;
  train::Ema ema(run.engine, run.net);
  run.step();
  EXPECT_TRUE(identical(run.values(ema), run.values()));
}

TEST(Ema, AFrozenParameterTakesNoRoomUnlessItIsToBeUnfrozen) {
  AveragedRun run;
  train::Ema lean(run.engine, run.net, {.buffers = false});
  train::Ema whole(run.engine, run.net, {.buffers = false, .frozen = true});
  std::int64_t frozen_bytes = 0;
  for (const auto& each : run.engine.named_parameters())
    frozen_bytes += each.name == "frozen" ? 4 * (each.end - each.begin) : 0;
  EXPECT_EQ(whole.bytes() - lean.bytes(), frozen_bytes);
  run.net["frozen"].set_requires_grad(true);
  const auto stats = run.step();
  whole.update(stats);
  EXPECT_TRUE(refuses([&] { lean.update(stats); }, {"'frozen'", "EmaOptions::frozen"}));
}

TEST(Ema, AfterAnErrorInsideItMustBeSwappedBack) {
  AveragedRun run;
  EXPECT_TRUE(refuses([&] { train::Ema(run.engine, run.net, {.decay = 1}); }, {"decay is 1"}));
  train::Ema ema(run.engine, run.net);
  ema.update(run.step());
  const auto stats = run.step();
  ema.update(stats);
  const auto own = run.values();
  EXPECT_TRUE(refuses([&] { ema.with_average([] { throw Error("no disk"); }); }, {"no disk"}));
  EXPECT_TRUE(refuses([&] { ema.update(stats); }, {"call swap()"}));
  ema.swap();
  EXPECT_TRUE(identical(run.values(), own));
}

/// Resumes, takes `steps`, saves, and returns the average, or without one the weights.
Tensors run_in_folder(const std::filesystem::path& folder, int steps, bool averages,
                      ResumeOptions options = {}) {
  AveragedRun run;
  train::Ema ema(run.engine, run.net, {.decay = 0.9});
  Checkpoints checkpoints(world(), folder);
  checkpoints.track("model", run.engine);
  checkpoints.track("optimizer", *run.optimizer);
  if (averages) ema.track(checkpoints);
  options.optional = {"ema"};
  const auto last = checkpoints.resume(options).value_or(0);
  for (int i = 0; i < steps; ++i) ema.update(run.step());
  if (steps > 0) checkpoints.save(last + steps);
  return averages ? run.values(ema) : run.values();
}

TEST(Ema, ResumesToTheBitAndLoadsWithTheWeightsAlone) {
  const SharedFolder folder;
  const auto unbroken = run_in_folder(folder.path() / "unbroken", 5, true);
  run_in_folder(folder.path() / "broken", 2, true);
  EXPECT_TRUE(identical(run_in_folder(folder.path() / "broken", 3, true), unbroken));
  EXPECT_TRUE(identical(run_in_folder(folder.path() / "broken", 0, true, {.weights_only = true}),
                        unbroken));
}

TEST(Ema, MayStartAtAResumeButIsNotDroppedUnasked) {
  const SharedFolder folder;
  const auto weights = run_in_folder(folder.path(), 2, false);
  EXPECT_TRUE(identical(run_in_folder(folder.path(), 0, true), weights));
  run_in_folder(folder.path(), 2, true);
  EXPECT_TRUE(refuses([&] { run_in_folder(folder.path(), 1, false); }, {"'ema'", "allow"}));
  run_in_folder(folder.path(), 1, false, {.allow_changes = true});
  EXPECT_TRUE(
      identical(run_in_folder(folder.path(), 0, true), run_in_folder(folder.path(), 0, false)));
}

}  // namespace
}  // namespace tandem::test
