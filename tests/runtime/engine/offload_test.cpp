// Master weights and optimizer state in host memory give the bits that they give on the device.
#include <torch/optim/adam.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <thread>

#include "device/host_memory.h"
#include "engine/engine_state.h"
#include "engine/offloaded_update.h"
#include "support/short_run.h"

namespace tandem::test {
namespace {

EngineOptions offloading(EngineOptions options, std::int64_t chunk = 128) {
  options.offload = Offload::kOptimizer;
  options.offload_chunk = chunk;
  return options;
}

// With a skipped step, and one in which two layers get no gradient.
void uneven_steps(ShortRun& run, std::vector<double>& results) {
  for (int step = 0; step < 5; ++step) {
    const auto layers = step == 0 || step == 3 ? std::vector{0, 2, 4} : std::vector<int>();
    run.backward(layers);
    run.backward(layers, step == 2 && is_last_rank() ? NAN : 1);
    if (step == 1) run.engine.finish_gradients();
    const auto stats = run.step();
    EXPECT_EQ(stats.skipped(), step == 2);
    if (step != 2) results.insert(results.end(), {stats.loss(), stats.grad_norm()});
  }
}

using Script = std::function<void(ShortRun&, std::vector<double>& results)>;

void expect_same_when_offloaded(const EngineOptions& options, const MakeOptimizers& make,
                                const Script& script = uneven_steps,
                                const std::vector<std::int64_t>& chunks = {128}) {
  const auto outcome = [&](const EngineOptions& own) {
    ShortRun run(own, make);
    const Watch watch(run.engine);
    const auto start = run.snapshot();
    std::vector<double> results;
    script(run, results);
    auto end = run.snapshot();
    EXPECT_FALSE(identical(end, start));
    return std::pair(std::move(end), results);
  };
  const auto [state, results] = outcome(options);
  for (const auto chunk : chunks) {
    SCOPED_TRACE(chunk);
    const auto [offloaded_state, offloaded_results] = outcome(offloading(options, chunk));
    EXPECT_TRUE(identical(offloaded_state, state));
    EXPECT_EQ(offloaded_results, results);
  }
}

TEST(OffloadedUpdate, AdamWGivesTheSameBitsWithAnyChunk) {
  expect_same_when_offloaded({.max_grad_norm = 1}, one_adamw, uneven_steps, {64, 192, 1 << 24});
}

TEST(OffloadedUpdate, SeveralOptimizersWithUnequalStateShareAChunk) {
  expect_same_when_offloaded({.max_grad_norm = 1}, mixed_optimizers, uneven_steps, {64, 1 << 24});
}

TEST(OffloadedUpdate, AUsersOptimizerGivesTheSameBits) {
  expect_same_when_offloaded({}, one_own_adam);
}

TEST(OffloadedUpdate, GivesTheSameBitsWithTheOtherOptions) {
  for (const auto& options : std::vector<EngineOptions>{
           {.compute_dtype = at::kBFloat16, .reduce_dtype = at::kBFloat16},
           {.compute_dtype = at::kHalf, .initial_loss_scale = 2, .weight_buffers = kAllUnits},
           {.shard_size = 1, .overlap = false},
           {.memory_budget = 1 << 30, .register_buffers = true},
           {.max_grad_norm = 1, .state_dtype = at::kBFloat16},
           {.compute_dtype = at::kBFloat16, .state_dtype = at::kBFloat16}}) {
    expect_same_when_offloaded(options, mixed_optimizers);
  }
}

/// Derives from the base itself, and adds 1 to its state in each step.
class CountingOptimizer final : public tandem::Optimizer {
 public:
  explicit CountingOptimizer(const Tensors& slices)
      : Optimizer({.algorithm = "Counting", .optional_state = {"visits"}}, {slices},
                  std::make_unique<torch::optim::SGDOptions>(1)) {}

  std::int64_t most_at_once = 0;

 private:
  void update(const Tensor& /*divisor*/, const Tensor& skip) override {
    std::int64_t elements = 0;
    for (const auto& slice : slices_to_update(param_groups()[0])) {
      for (const auto& each : {slice.weights, slice.gradient, slice.state[0], slice.steps}) {
        EXPECT_EQ(each.scalar_type(), at::kFloat);
        EXPECT_FALSE(detail::is_offloaded(each));
      }
      slice.state[0].add_(slice.steps.add_(1 - skip));
      elements += slice.weights.numel();
    }
    most_at_once = std::max(most_at_once, elements);
  }
};

TEST(OffloadedUpdate, AnOptimizerSeesEachElementOnceInBoundedFp32PiecesWithItsStep) {
  for (const auto& options : {offloading({}), offloading({.state_dtype = at::kBFloat16}),
                              EngineOptions{.offload_chunk = 128, .state_dtype = at::kBFloat16}}) {
    ShortRun run(options, [](const Tensors& slices) {
      return std::vector<Optimizer>{std::make_shared<CountingOptimizer>(slices)};
    });
    for (int step = 0; step < 3; ++step) {
      run.backward();
      run.step();
    }
    EXPECT_LE(dynamic_cast<CountingOptimizer&>(*run.optimizers[0]).most_at_once, 128);
    for (const auto& slice : run.engine.parameters()) {
      if (slice.numel() == 0) continue;
      const auto [tensors, steps] = run.state_of(slice);
      EXPECT_TRUE(tensors[0].eq(1 + 2 + 3).all().item<bool>());
      EXPECT_EQ(steps.item<float>(), 3);
    }
  }
}

// Separate copies would leave the padding between the slices as it was.
TEST(OffloadedUpdate, NeighboursTravelInOneCopyAndUnitsWithoutGradientsNotAtAll) {
  if (world().state()->device_kind() != DeviceKind::kCpu) GTEST_SKIP() << "the host reads a buffer";
  ShortRun run(offloading({.shard_size = 1}, 1 << 24));
  run.backward({1});
  run.engine.finish_gradients();
  const auto& model = run.engine.state().model();
  const detail::OffloadedUpdate update(*world().state(), model.scheduled_units(),
                                       detail::work_of({run.optimizers[0].get()}, model), 1 << 24,
                                       {});
  EXPECT_THAT(update.chunks(), testing::ElementsAre(0, 1, 0, 0, 0, 1));
  const auto rows = torch::full({3, update.buffer_bytes() / 3 / 4}, NAN);
  update.upload(1, 0, rows.view(at::kByte).flatten(), {});
  // Only the padding after the last slice is left, in the rows of the two moments.
  EXPECT_EQ(rows.isnan().sum().item<std::int64_t>(), 2 * (64 - kWidth));
}

TEST(OffloadedUpdate, StateMayBeAddedAndResetBetweenSteps) {
  const MakeOptimizers make = [](const Tensors& slices) {
    return std::vector<Optimizer>{
        std::make_shared<SGD>(Tensors(slices.begin(), slices.begin() + 7), SGDOptions{.lr = 0.01})};
  };
  expect_same_when_offloaded({}, make, [](ShortRun& run, std::vector<double>& results) {
    const auto step = [&] {
      run.backward();
      results.push_back(run.step().loss());
    };
    const auto weight = run.net->layer(0)["weight"];
    weight.set_requires_grad(false);
    step();
    auto& sgd = *run.optimizers[0];
    dynamic_cast<torch::optim::SGDOptions&>(sgd.param_groups()[0].options()).momentum(0.9);
    step();
    weight.set_requires_grad(true);
    const auto slices = run.engine.parameters();
    run.optimizers.push_back(one_adamw(Tensors(slices.begin() + 7, slices.end())).front());
    step();
    for (const auto& each : run.optimizers) each->state().clear();
    step();
  });
}

TEST(OffloadedUpdate, TwoOptimizersOfOneSliceKeepTheirOwnState) {
  expect_same_when_offloaded({}, one_adamw, [](ShortRun& run, std::vector<double>& results) {
    auto other = one_adamw(run.engine.parameters());
    for (int step = 0; step < 4; ++step) {
      run.backward();
      results.push_back(run.step().loss());
      run.optimizers.swap(other);
    }
  });
}

TEST(OffloadedUpdate, SlicesAndStateAreOnTheHostAndGradientsAndCountsOnTheDevice) {
  ShortRun run(offloading({}, 64));
  run.backward();
  run.engine.finish_gradients();
  for (const auto& slice : run.engine.parameters()) {
    EXPECT_EQ(detail::is_offloaded(slice), slice.numel() > 0);
    EXPECT_FALSE(detail::is_offloaded(slice.grad()));
    EXPECT_EQ(slice.grad().device(), run.engine.device());
  }
  run.step();
  for (const auto& slice : run.engine.parameters()) {
    if (slice.numel() == 0) continue;
    const auto [tensors, steps] = run.state_of(slice);
    EXPECT_TRUE(detail::is_offloaded(tensors[0]) && detail::is_offloaded(tensors[1]));
    EXPECT_FALSE(detail::is_offloaded(steps));
    EXPECT_EQ(steps.device(), run.engine.device());
    EXPECT_EQ(steps.item<float>(), 1);
  }
  // Three buffers, each with a chunk of the weights and of two moments.
  EXPECT_EQ(run.engine.memory().offload_buffers, 3 * 3 * 64 * 4);
}

TEST(OffloadedUpdate, AnOptimizerTakesItsHostMemoryOnceAndOnlyForWhatIsTrained) {
  const auto& host = detail::HostMemory::of(*world().state());
  const auto before = host.allocated();
  {
    ShortRun run(offloading({}), one_adamw, [](Net& net) {
      net.add("head", {kWidth, kWidth});
      net.add("frozen", {192, 64}).set_requires_grad(false);
      net.fill(2);
    });
    std::int64_t trained = 0;
    for (const auto& slice : run.engine.parameters())
      trained += slice.requires_grad() ? (slice.numel() + 63) / 64 * 64 : 0;
    const auto expected = before + run.engine.memory().offloaded_shards + (2 * 4 * trained);
    EXPECT_EQ(host.allocated(), expected);
    for (int step = 0; step < 2; ++step) {
      run.backward();
      run.step();
      run.optimizers[0]->state().clear();
    }
    EXPECT_EQ(host.allocated(), expected);
  }
  EXPECT_EQ(host.allocated(), before);
}

TEST(OffloadedUpdate, AStepWaitsForAReaderOfTheState) {
  ShortRun run(offloading({}));
  run.backward();
  run.step();
  const auto before = run.snapshot();
  run.backward();
  Tensors seen;
  std::jthread reader(
      [&, hold = detail::HostMemory::of(*world().state()).hold_for_reading()]() mutable {
        std::this_thread::sleep_for(std::chrono::milliseconds(300));
        seen = run.snapshot();
        hold.reset();
      });
  run.step();
  reader.join();
  EXPECT_TRUE(identical(seen, before));
  EXPECT_FALSE(identical(run.snapshot(), before));
}

TEST(OffloadedUpdate, RefusesLibtorchsOptimizersAndGoesOn) {
  ShortRun run(offloading({}));
  torch::optim::Adam stock(run.engine.parameters());
  run.backward();
  EXPECT_TRUE(refuses([&] { run.engine.step(stock); },
                      {"torch::optim::Adam", "offloaded", "tandem::AdamW"}));
  EXPECT_FALSE(run.step().skipped());
}

}  // namespace
}  // namespace tandem::test
