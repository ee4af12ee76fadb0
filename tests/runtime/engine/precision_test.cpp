#include <ATen/autocast_mode.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>

#include "support/tensor_memory.h"
#include "support/twins.h"
#include "tandem/collectives.h"
#include "tandem/optim.h"

namespace tandem::test {
namespace {

class HalfPrecision : public testing::TestWithParam<at::ScalarType> {};
INSTANTIATE_TEST_SUITE_P(Each, HalfPrecision, testing::Values(torch::kBFloat16, torch::kFloat16));

// The reference rounds at the same places, so one step from equal weights has the fp32 tolerance.
TEST_P(HalfPrecision, GradientsAreThoseOfRoundedWeightsSummedInFp32) {
  for (const bool recompute : {false, true}) {
    Twins twins(five_layers, {.engine = {.compute_dtype = GetParam(), .initial_loss_scale = 1},
                              .recompute = recompute});
    twins.train(straight_through, 1);
    EXPECT_EQ((*twins.sharded)["layer0.weight"].scalar_type(), GetParam());
    EXPECT_EQ(twins.slice("layer0.weight").scalar_type(), torch::kFloat);
  }
}

TEST_P(HalfPrecision, AStockConvolutionAndBatchNormModelTrainsAndBuffersKeepTheirDtype) {
  Twins twins(convolutions, {.engine = {.compute_dtype = GetParam(), .initial_loss_scale = 1}});
  twins.train([](const Pass& pass) { pass.backward(score(on_images(pass.net))); }, 1);
  auto& net = *twins.sharded;
  EXPECT_EQ(net["layer0.stack.0.weight"].scalar_type(), GetParam());
  EXPECT_EQ(net["layer0.stack.1.weight"].scalar_type(), torch::kFloat);
  EXPECT_EQ(net["layer0.stack.1.running_mean"].scalar_type(), torch::kFloat);
  EXPECT_EQ(net["layer0.stack.1.num_batches_tracked"].scalar_type(), torch::kLong);
}

Optimizer plain_sgd(const std::vector<NamedParameter>& parameters, bool sharded) {
  if (sharded) return std::make_shared<SGD>(slices_of(parameters), SGDOptions{.lr = 0.01});
  return std::make_shared<torch::optim::SGD>(slices_of(parameters), 0.01);
}

TEST(Precision, SmallGradientsAndUpdatesAreNotRoundedAway) {
  const auto build = [](Net& net) {
    const auto layer = make_layer(
        [](LayerImpl& self, const Tensors&) { return Tensors{self["one"].sum() / 512}; });
    layer->register_parameter("one", torch::ones({200}));
    net.push(layer);
  };
  Twins twins(build, {.engine = {.compute_dtype = torch::kBFloat16}, .optimizer = plain_sgd});
  // A sum in bf16 would stop growing at 256 terms.
  for (int micro = 0; micro < 512; ++micro) twins.engine.backward(twins.sharded->call(0, {})[0]);
  twins.engine.step(*twins.optimizer);
  EXPECT_TRUE(
      twins.slice("layer0.one").eq(static_cast<float>(1 - (0.01 / 512))).all().item<bool>());
}

// Fits one batch, and returns the last loss.
double fit(const TwinOptions& options, int steps) {
  Twins twins(five_layers, options);
  torch::manual_seed(world().rank());
  const auto x = twins.sharded->input();
  double loss = 0;
  for (int step = 0; step < steps; ++step) {
    twins.engine.backward(score(twins.sharded->through(x)), 4);
    loss = twins.engine.step(*twins.optimizer).loss();
    twins.watch->forget();
  }
  return loss;
}

TEST_P(HalfPrecision, TrainsAsFarAsFp32InFlatMemory) {
  const double start = fit({}, 1);
  const double full = fit({}, 200);
  const TwinOptions options{.engine = {.compute_dtype = GetParam()}, .recompute = true};
  double half = 0;
  const auto peak = measure_tensors([&] { half = fit(options, 200); }).peak;
  EXPECT_LT(full, start / 20);
  EXPECT_NEAR(half, full, start / 200);
  EXPECT_EQ(peak, measure_tensors([&] { fit(options, 3); }).peak);
}

TEST(Precision, TheCallersAutocastIsReplayedAndCachesNothingStale) {
  const auto device_type = device(world()).type();
  const auto build = [](Net& net) {
    net.add("head", {kWidth, kWidth});
    net.fill(5);
  };
  for (const bool recompute : {false, true}) {
    Twins twins(build, {.recompute = recompute, .optimizer = plain_sgd});
    for (int step = 0; step < 3; ++step) {
      twins.accumulate([&](const Pass& pass) {
        if (&pass.net == twins.plain.get())
          at::autocast::clear_cache();  // the engine does this itself
        at::autocast::set_autocast_dtype(device_type, torch::kBFloat16);
        at::autocast::set_autocast_enabled(device_type, true);
        const auto output = pass.net.through(pass.net.input().mm(pass.net["head"]));
        at::autocast::set_autocast_enabled(device_type, false);
        pass.backward(score(output));
      });
      twins.step();
    }
  }
  at::autocast::clear_cache();
}

TEST(Precision, Fp16sLossScaleFollowsOverflowsOnAnyRank) {
  Twins twins(five_layers, {.engine = {.compute_dtype = torch::kFloat16,
                                       .initial_loss_scale = 64,
                                       .loss_scale_interval = 2}});
  std::vector<double> scales;
  std::vector<bool> skipped;
  for (int step = 0; step < 6; ++step) {
    const double factor = step == 2 && is_last_rank() ? 1e4 : 0.01;
    twins.engine.backward(score(twins.sharded->through(twins.sharded->input())) * factor);
    const auto stats = twins.engine.step(*twins.optimizer);
    scales.push_back(stats.loss_scale());
    skipped.push_back(stats.skipped());
  }
  EXPECT_THAT(scales, testing::ElementsAre(64, 64, 128, 64, 64, 128));
  EXPECT_THAT(skipped, testing::ElementsAre(false, false, true, false, false, false));
}

TEST(Precision, Fp16sLossScaleSavesGradientsThatWouldUnderflow) {
  const auto norm = [](const EngineOptions& options) {
    Twins twins(five_layers, {.engine = options});
    torch::manual_seed(3);
    twins.engine.backward(score(twins.sharded->through(twins.sharded->input())) * 1e-9);
    return twins.engine.step(*twins.optimizer).grad_norm();
  };
  const double exact = norm({});
  EXPECT_NEAR(norm({.compute_dtype = torch::kFloat16, .initial_loss_scale = 1 << 26}), exact,
              exact / 100);
  EXPECT_EQ(norm({.compute_dtype = torch::kFloat16, .initial_loss_scale = 1}), 0);
}

}  // namespace
}  // namespace tandem::test
