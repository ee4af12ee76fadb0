// The update of master weights and optimizer state in bf16, with stochastic rounding.
#include <cmath>

#include "engine/engine_state.h"
#include "support/short_run.h"

namespace tandem::test {
namespace {

constexpr EngineOptions kStateInBf16 = {.state_dtype = at::kBFloat16};

// Steps with the gradient that `of_index` gives each element's index in its parameter.
void step_with_gradient(ShortRun& run, const std::function<Tensor(const Tensor&)>& of_index) {
  run.backward();
  run.engine.finish_gradients();
  for (const auto& each : run.engine.named_parameters()) {
    if (each.begin < each.end)
      each.slice.grad().copy_(of_index(torch::arange(each.begin, each.end)));
  }
  run.step();
}

void step_with_gradient(ShortRun& run, double value) {
  step_with_gradient(run, [&](const Tensor& index) { return torch::full(index.sizes(), value); });
}

Tensors weights_after_given_gradients(ShortRun& run, int steps = 3) {
  for (int step = 0; step < steps; ++step)
    step_with_gradient(run,
                       [&](const Tensor& index) { return (index * (7 + step) % 23 - 11) / 8; });
  return run.weights();
}

TEST(Bf16Update, EqualGradientsGiveTheSameBitsHoweverTheModelIsSplit) {
  for (const auto& make : std::vector<MakeOptimizers>{one_adamw, mixed_optimizers}) {
    const auto weights = [&](EngineOptions options, bool has_units) {
      options.state_dtype = at::kBFloat16;
      ShortRun run(options, make, with_head, has_units);
      return weights_after_given_gradients(run);
    };
    const auto whole = weights({.shard_size = 1}, true);
    EXPECT_TRUE(identical(weights({}, true), whole)) << "sharded over all ranks";
    EXPECT_TRUE(identical(weights({}, false), whole)) << "without units";
    EXPECT_TRUE(identical(weights({.offload_chunk = 128}, true), whole)) << "in small fp32 copies";
    EXPECT_TRUE(
        identical(weights({.offload = Offload::kOptimizer, .offload_chunk = 64}, true), whole));
  }
}

TEST(Bf16Update, TheBitsFollowFromTheSeedAndTheCountOfUpdates) {
  for (const auto& make : std::vector<MakeOptimizers>{one_adamw, one_own_adam}) {
    const auto weights = [&](std::int64_t seed, std::int64_t updates) {
      ShortRun run({.state_dtype = at::kBFloat16, .rounding_seed = seed}, make);
      auto& count = run.engine.state().updater().totals().state().updates;
      count = updates;
      auto result = weights_after_given_gradients(run, 1);
      EXPECT_EQ(count, updates + 1);
      return result;
    };
    const auto first = weights(0, 0);
    EXPECT_TRUE(identical(weights(0, 0), first));
    EXPECT_FALSE(identical(weights(1, 0), first));
    EXPECT_FALSE(identical(weights(0, 1), first));
    EXPECT_FALSE(identical(weights(0, 1), weights(1, 0)));
  }
}

// Two equal parameters of ones in the root, and a head to give `backward` something to do.
void two_ranges_of_ones(Net& net) {
  for (const auto* name : {"a", "b"}) net.register_parameter(name, torch::ones({8192}));
  net.add("head", {kWidth, kWidth});
}

void give_ones_a_gradient(ShortRun& run, double value) {
  const auto& net = *run.net;
  run.engine.backward((net["a"].sum() + net["b"].sum()) * value, 1);
  run.step();
}

TEST(Bf16Update, UpdatesFarBelowTheSpacingOfBf16AddUp) {
  constexpr double kRate = 0x1p-14;  // the spacing below 1 is 64 times that
  constexpr int kSteps = 200;
  const std::vector<MakeOptimizers> optimizers = {
      [](const Tensors& slices) {
        return std::vector<Optimizer>{std::make_shared<SGD>(slices, SGDOptions{.lr = kRate})};
      },
      [](const Tensors& slices) {
        return std::vector<Optimizer>{
            std::make_shared<AdamW>(slices, AdamWOptions{.lr = kRate, .weight_decay = 0})};
      },
      [](const Tensors& slices) {
        return std::vector<Optimizer>{
            std::make_shared<OwnAdam>(slices, torch::optim::AdamOptions(kRate))};
      }};
  for (const auto& make : optimizers) {
    ShortRun run(kStateInBf16, make, two_ranges_of_ones);
    for (int step = 0; step < kSteps; ++step) give_ones_a_gradient(run, 1);
    const auto weights = run.weights();
    // An element moves by a binomial count of spacings, so the mean's deviation is 0.6%.
    for (const auto& moved : {1 - weights[0], 1 - weights[1]})
      EXPECT_NEAR(moved.mean().item<double>() / (kSteps * kRate), 1, 0.03);
    EXPECT_FALSE(weights[0].equal(weights[1])) << "each parameter has bits of its own";
  }
}

// Rounded to the nearest, 0.999 times a bf16 is that number again.
TEST(Bf16Update, TheSecondMomentDecaysWithABetaOf0999) {
  constexpr int kSteps = 200;
  for (const auto& make : std::vector<MakeOptimizers>{one_adamw, one_own_adam}) {
    ShortRun run(kStateInBf16, make, two_ranges_of_ones);
    give_ones_a_gradient(run, 1);
    for (int step = 0; step < kSteps; ++step) give_ones_a_gradient(run, 0);
    for (const auto& each : run.engine.named_parameters()) {
      if (each.name == "head" || each.slice.numel() < 1000) continue;
      const auto [tensors, steps] = run.state_of(each.slice);
      EXPECT_EQ(tensors[1].scalar_type(), at::kBFloat16);
      EXPECT_NEAR(tensors[1].to(at::kDouble).mean().item<double>() / 0.001, std::pow(0.999, kSteps),
                  0.005);
      EXPECT_EQ(steps.scalar_type(), at::kFloat);
      EXPECT_EQ(steps.item<float>(), kSteps + 1);
    }
  }
}

TEST(Bf16Update, ASkippedStepChangesNoBit) {
  ShortRun run(kStateInBf16, mixed_optimizers);
  step_with_gradient(run, 0.3);
  const auto before = run.snapshot();
  run.backward({}, is_last_rank() ? INFINITY : 1);
  EXPECT_TRUE(run.step().skipped());
  EXPECT_TRUE(identical(run.snapshot(), before));
}

TEST(Bf16Update, FinishedGradientsAndTheirNormAreRightOnAverage) {
  // The nearest bf16 is 0.3% from 341, and 0.1% from its inverse.
  constexpr double kWeight = 341;
  for (const bool finishes : {false, true}) {
    ShortRun run({.offload_chunk = 1024, .state_dtype = at::kBFloat16}, one_adamw,
                 two_ranges_of_ones);
    run.engine.backward((*run.net)["a"].sum() + (*run.net)["b"].sum(), kWeight);
    if (finishes) run.engine.finish_gradients();
    for (const auto& each : run.engine.named_parameters()) {
      if (!finishes || each.name == "head" || each.slice.numel() < 1000) continue;
      EXPECT_EQ(each.slice.grad().scalar_type(), at::kBFloat16);
      EXPECT_NEAR(each.slice.grad().to(at::kDouble).mean().item<double>() * kWeight, 1, 3e-4);
    }
    EXPECT_NEAR(run.step().grad_norm() * kWeight / std::sqrt(2 * 8192), 1, 1e-4);
  }
}

TEST(Bf16Update, StaysCloseToTheUpdateInFp32) {
  const auto change = [](const EngineOptions& options) {
    ShortRun run(options, mixed_optimizers);
    const auto flat = [](Tensors all) {
      for (auto& each : all) each = each.flatten();
      return torch::cat(all);
    };
    const auto before = flat(run.weights());
    return flat(weights_after_given_gradients(run)) - before;
  };
  // Each step moves a weight of about 0.3 by 0.01, and rounds it by up to 0.002.
  EXPECT_LT(relative_error(change(kStateInBf16), change({})), 0.1);
}

TEST(Bf16Update, RefusesLibtorchsOptimizers) {
  ShortRun run(kStateInBf16);
  torch::optim::SGD stock(run.engine.parameters(), 0.1);
  run.backward();
  EXPECT_TRUE(refuses([&] { run.engine.step(stock); },
                      {"torch::optim::SGD", "state_dtype", "tandem::ElementwiseOptimizer"}));
}

TEST(Bf16Update, RefusesAGradientThatWasReplacedByOneInFp32) {
  ShortRun run({.shard_size = 1, .state_dtype = at::kBFloat16});
  run.backward();
  run.engine.finish_gradients();
  const auto slice = run.engine.parameters()[0];
  slice.mutable_grad() = slice.grad().to(at::kFloat);
  EXPECT_TRUE(refuses([&] { run.step(); }, {"'head'", "Float", "BFloat16", "in place"}));
}

}  // namespace
}  // namespace tandem::test
