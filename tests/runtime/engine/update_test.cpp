// From gradients to new weights: normalising, clipping, skipping, and the optimizers.
#include <torch/optim.h>

#include <cmath>

#include "support/own_adam.h"
#include "support/twins.h"
#include "tandem/optim.h"

namespace tandem::test {
namespace {

namespace optim = torch::optim;

TEST(Update, StacksOfOddAndEvenLengthMatchTheReference) {
  for (const int layers : {1, 2, 5, 6}) Twins([&](Net& net) { net.fill(layers); }).train();
}

TEST(Update, TheGradientIsThatOfTheSummedLossOverTheGlobalCount) {
  Twins twins;
  const auto masked = [](const Pass& pass) {
    constexpr int kValid[] = {1, 7, 20, 3};
    const int valid = kValid[((2 * pass.rank) + pass.micro) % 4];
    pass.backward(score(pass.net.through(pass.net.input(20)).slice(0, 0, valid)), valid);
  };
  twins.train(masked);
  twins.accumulate(masked);  // a shorter last window
  twins.step(false);
}

TEST(Update, AnEmptyRankAddsZeroAndAnEmptyStepIsSkipped) {
  Twins twins;
  for (int step = 0; step < 4; ++step) {
    twins.accumulate([](const Pass& pass) {
      const int valid = pass.step % 2 == 1 || pass.rank == 1 ? 0 : 3;
      pass.backward(score(pass.net.through(pass.net.input()).slice(0, 0, valid)), valid);
    });
    EXPECT_EQ(twins.step(step < 2).skipped(), step % 2 == 1);
  }
  EXPECT_TRUE(twins.step().skipped()) << "no backward at all";
}

TEST(Update, ClipsByOneNormThatCountsEachElementOnce) {
  Twins twins(
      [](Net& net) {
        net.register_parameter("tied", net.add("table", {kWidth, kWidth}));
        net.add("scale", {kWidth});
        net.fill(5);
      },
      {.engine = {.max_grad_norm = 0.5}});
  const auto run = [](const Pass& pass) {
    auto& net = pass.net;
    const auto output = net.through(net.input().mm(net["table"])).mm(net["tied"].t());
    pass.backward(score(output) + (100 * net["scale"][0]), 2);
  };
  twins.train(run);
  twins.accumulate(run);
  EXPECT_GT(twins.step().grad_norm(), 50);
}

Optimizer own_or_stock_adam(const std::vector<NamedParameter>& parameters, bool sharded) {
  const auto options = optim::AdamOptions(0.01).eps(0.01);
  if (sharded) return std::make_shared<OwnAdam>(slices_of(parameters), options);
  return std::make_shared<optim::Adam>(slices_of(parameters), options);
}

TEST(Update, ANonFiniteValueOnOneRankSkipsTheStepOnAll) {
  const MakeOptimizer stock = [](const auto& parameters, bool) {
    return std::make_shared<optim::Adam>(slices_of(parameters), optim::AdamOptions(0.01).eps(0.01));
  };
  for (const auto& optimizer : {MakeOptimizer(), stock, MakeOptimizer(own_or_stock_adam)}) {
    Twins twins(five_layers, {.engine = {.max_grad_norm = 1}, .optimizer = optimizer});
    for (int step = 0; step < 5; ++step) {
      const auto before = torch::cat(twins.engine.parameters());
      twins.accumulate([](const Pass& pass) {
        const bool spoiled = pass.is_last_rank() && pass.step % 2 == 0;
        pass.backward(score(pass.net.through(pass.net.input())) * (spoiled ? INFINITY : 1));
      });
      const auto stats = twins.step(step == 2);
      EXPECT_EQ(stats.skipped(), step % 2 == 0);
      EXPECT_EQ(stats.skipped_on_device().item<float>(), step % 2 == 0 ? 1 : 0);
      EXPECT_EQ(torch::cat(twins.engine.parameters()).equal(before), step % 2 == 0);
    }
  }
}

TEST(Update, ARunOfSkippedStepsStopsTheJob) {
  Twins twins(five_layers, {.engine = {.max_skipped_steps = 2}});
  const auto spoil = [&](int steps) {
    for (int i = 0; i < steps; ++i) {
      twins.engine.backward(score(twins.sharded->through(twins.sharded->input())) * NAN);
      twins.engine.step(*twins.optimizer);
    }
  };
  spoil(2);
  twins.train(straight_through, 1);
  spoil(2);
  // On a GPU the host learns of a step during the next.
  EXPECT_TRUE(refuses([&] { spoil(2); }, {"3 steps in a row", "not finite", "max_skipped_steps"}));
}

TEST(Update, GroupsAreChosenByNameAndShape) {
  const auto grouped = [](const std::vector<NamedParameter>& parameters,
                          bool sharded) -> Optimizer {
    Tensors matrices;
    Tensors others;
    for (const auto& each : parameters) {
      (each.shape.size() == 2 && !each.name.starts_with("layer0") ? matrices : others)
          .push_back(each.slice);
    }
    const auto fast = optim::AdamWOptions(0.05).eps(0.01).weight_decay(0.5).amsgrad(true);
    const std::vector<optim::OptimizerParamGroup> groups = {
        {matrices, std::make_unique<optim::AdamWOptions>(fast)}, {others}};
    if (sharded)
      return std::make_shared<AdamW>(groups,
                                     AdamWOptions{.lr = 0.01, .eps = 0.01, .weight_decay = 0});
    return std::make_shared<optim::AdamW>(groups,
                                          optim::AdamWOptions(0.01).eps(0.01).weight_decay(0));
  };
  Twins twins(five_layers, {.optimizer = grouped});
  twins.train();
  const auto first = twins.engine.named_parameters().front();
  EXPECT_EQ(first.name, "layer0.weight");
  EXPECT_THAT(first.shape, testing::ElementsAre(kWidth, kWidth));
  EXPECT_EQ(first.slice.numel(), first.end - first.begin);
  EXPECT_EQ(first.slice.numel() < kWidth * kWidth, world().size() > 1);
}

TEST(Update, FusedSgdMatchesLibtorchs) {
  for (const SGDOptions options : {SGDOptions{.lr = 0.01},
                                   {.lr = 0.01, .momentum = 0.9, .weight_decay = 0.1},
                                   {.lr = 0.01, .momentum = 0.5, .nesterov = true}}) {
    const auto make = [&](const auto& parameters, bool sharded) -> Optimizer {
      if (sharded) return std::make_shared<SGD>(slices_of(parameters), options);
      return std::make_shared<optim::SGD>(slices_of(parameters),
                                          optim::SGDOptions(options.lr)
                                              .momentum(options.momentum)
                                              .weight_decay(options.weight_decay)
                                              .nesterov(options.nesterov));
    };
    Twins twins(five_layers, {.engine = {.max_grad_norm = 5}, .optimizer = make});
    twins.accumulate(
        [](const Pass& pass) { pass.backward(score(pass.net.through(pass.net.input())) * NAN); });
    twins.step(false);  // so that the first update is not the first step
    twins.train();
  }
}

template <typename Stock, typename Options>
void expect_stock_optimizer_works(const Options& options) {
  const auto make = [&](const auto& parameters, bool) {
    return std::make_shared<Stock>(slices_of(parameters), options);
  };
  Twins(five_layers, {.engine = {.max_grad_norm = 5}, .optimizer = make}).train();
}

TEST(Update, EveryElementWiseOptimizerOfLibtorchWorks) {
  expect_stock_optimizer_works<optim::SGD>(optim::SGDOptions(0.01).momentum(0.9).dampening(0.1));
  expect_stock_optimizer_works<optim::AdamW>(optim::AdamWOptions(0.01).eps(0.01));
  expect_stock_optimizer_works<optim::Adagrad>(optim::AdagradOptions(0.01).eps(0.01));
  expect_stock_optimizer_works<optim::RMSprop>(
      optim::RMSpropOptions(0.001).eps(0.01).momentum(0.5));
}

TEST(Update, AnOptimizerOfYourOwnGetsClippedGradientsAndCountsEachSlicesSteps) {
  Twins twins(five_layers, {.engine = {.max_grad_norm = 1}, .optimizer = own_or_stock_adam});
  twins.train(
      [](const Pass& pass) {
        const auto order = pass.step % 2 == 0 ? std::vector{0, 1, 3} : std::vector{0, 1, 2, 3, 4};
        pass.backward(score(pass.net.through(pass.net.input(), order)), 3);
      },
      4);
}

TEST(Update, AnOptimizerThatCheckpointsCouldNotSaveIsRefusedAtOnce) {
  const auto refused = [](const OptimizerSchema& schema, const char* words) {
    return refuses([&] { const OwnAdam optimizer(Tensors(), optim::AdamOptions(), schema); },
                   {words});
  };
  EXPECT_TRUE(refused({.state = {"mean"}}, "the algorithm is named ''"));
  EXPECT_TRUE(refused({.algorithm = "A", .state = {"a/b"}}, "'a/b'"));
  EXPECT_TRUE(refused({.algorithm = "A", .state = {"step"}}, "the step count"));
  EXPECT_TRUE(refused({.algorithm = "A", .state = {"m"}, .optional_state = {"m"}}, "'m' twice"));

  struct WithOptions final : ElementwiseOptimizer {
    explicit WithOptions(std::unique_ptr<optim::OptimizerOptions> options)
        : ElementwiseOptimizer({.algorithm = "A"}, {}, std::move(options)) {}
    void update_slice(const OptimizerSlice& /*slice*/, const optim::OptimizerOptions& /*options*/,
                      std::int64_t /*step*/) override {}
  };
  EXPECT_TRUE(refuses([] { const WithOptions optimizer(nullptr); }, {"are null"}));
  EXPECT_TRUE(
      refuses([] { const WithOptions optimizer(std::make_unique<optim::OptimizerOptions>()); },
              {"no learning rate", "get_lr"}));
}

TEST(Update, LibtorchsSchedulersDriveTheFusedOptimizers) {
  Twins twins;
  optim::StepLR ours(*twins.optimizer, 1, 0.5);
  optim::StepLR theirs(*twins.plain_optimizer, 1, 0.5);
  for (int step = 0; step < 4; ++step) {
    twins.train(straight_through, 1);
    ours.step();
    theirs.step();
  }
  EXPECT_LT(twins.optimizer->param_groups()[0].options().get_lr(), 0.002);
}

TEST(Update, SeveralOptimizersShareOneStep) {
  Twins twins(five_layers, {.engine = {.max_grad_norm = 1}});
  const auto slices = twins.engine.parameters();
  AdamW fused(Tensors(slices.begin(), slices.begin() + 7),
              {.lr = 0.01, .eps = 0.01, .weight_decay = 0.1});
  optim::AdamW stock(Tensors(slices.begin() + 7, slices.end()),
                     optim::AdamWOptions(0.01).eps(0.01).weight_decay(0.1));
  Twins single(five_layers, {.engine = {.max_grad_norm = 1}});
  single.accumulate();
  single.step(false);
  twins.accumulate();
  twins.engine.step(fused, stock);
  for (const auto& [name, master] : twins.masters)
    EXPECT_LE(relative_error(twins.slice(name), single.slice(name)), 1e-6) << name;
}

TEST(Update, RefusesOptimizersThatWouldDoTheWrongThing) {
  Twins twins;
  twins.accumulate();
  auto& engine = twins.engine;
  AdamW over_the_model(twins.sharded->parameters());
  EXPECT_TRUE(
      refuses([&] { engine.step(over_the_model); }, {"layer0.weight", "engine.parameters()"}));
  optim::LBFGS global(engine.parameters());
  EXPECT_TRUE(refuses([&] { engine.step(global); }, {"LBFGS"}));
  EXPECT_TRUE(refuses([&] { engine.step(*twins.optimizer, *twins.optimizer); },
                      {"layer0.weight", "twice"}));
  EXPECT_TRUE(refuses([&] { twins.optimizer->step(); }, {"engine.step(optimizer)"}));
  torch::serialize::OutputArchive archive;
  EXPECT_TRUE(refuses([&] { twins.optimizer->save(archive); }, {"sharded"}));
  EXPECT_TRUE(refuses([&] { AdamW(engine.parameters(), {.beta2 = 1}); }, {"beta2 is 1"}));
  twins.step();  // none of that did any harm
}

TEST(Update, RanksWhoseLearningRatesDifferAreToldBeforeTheUpdate) {
  if (world().size() == 1) GTEST_SKIP() << "needs several ranks";
  Twins twins;
  twins.accumulate();
  const auto before = torch::cat(twins.engine.parameters());
  if (world().rank() == 1) twins.optimizer->param_groups()[0].options().set_lr(0.005);
  EXPECT_TRUE(
      refuses([&] { twins.engine.step(*twins.optimizer); }, {"rank 1 has learning rate 0.005"}));
  EXPECT_TRUE(torch::cat(twins.engine.parameters()).equal(before));
}

}  // namespace
}  // namespace tandem::test
