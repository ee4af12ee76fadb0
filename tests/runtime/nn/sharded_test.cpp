// The fused layers in an engine, whose twin has the plain ones.
#include <torch/csrc/autograd/autograd.h>
#include <torch/utils.h>

#include <ranges>

#include "engine/hooks.h"
#include "runtime/nn/plain.h"
#include "support/tensor_memory.h"
#include "support/twins.h"
#include "tandem/collectives.h"
#include "tandem/optim.h"

namespace tandem::test {
namespace {

constexpr std::int64_t kClasses = 23;

bool is_sharded(const Tensor& parameter) { return detail::owner_of(parameter) != nullptr; }

// "a" and "b" are neighbours in the buffer, and "c" is not. "out" also gets a gradient by autograd.
Tensors block(LayerImpl& self, const Tensors& in) {
  const std::vector<nn::Affine> layers = {{self["a"]}, {self["b"]}, {self["c"], self["bias"]}};
  const auto y =
      is_sharded(self["a"])
          ? nn::swiglu_linear(nn::norm_linear(in[0], self["gain"], 0.1, layers), self["out"])
          : torch::linear(
                plain::swiglu(plain::joined(plain::norm(in[0], self["gain"], 0.1), layers)),
                self["out"]);
  return {in[0] + y * 0.2 + self["out"].mean(1)};
}

void blocks(Net& net) {
  net.add("table", {kClasses, kWidth});
  for (int i = 0; i < 4; ++i) {
    const auto layer = make_layer(block);
    for (const auto* name : {"a", "b"}) layer->add(name, {64, kWidth});
    layer->add("gain", {kWidth});
    layer->add("c", {6, kWidth});
    layer->add("bias", {6});
    layer->add("out", {kWidth, 67});
    net.push(layer);
  }
}

Tensor random_ids(std::int64_t length = 5) {
  return torch::randint(kClasses, {2, length}).to(device(world()));
}

Tensor embedded(Net& net, std::int64_t length = 5) {
  const auto table = net["table"];
  const auto ids = random_ids(length);
  return is_sharded(table) ? nn::embedding(table, ids, 3) : torch::embedding(table, ids, 3);
}

// The head is tied, and one layer is called twice.
void language_of(const Pass& pass, std::int64_t length, std::int64_t chunk) {
  const auto hidden = pass.net.through(embedded(pass.net, length), {0, 1, 1, 2, 3, 0});
  const nn::Affine head{pass.net["table"]};
  const auto targets = random_ids(length);
  pass.backward((is_sharded(head.weight)
                     ? nn::linear_cross_entropy(hidden, head, targets, {.chunk_tokens = chunk})
                     : plain::losses(hidden, head, targets))
                    .sum(),
                static_cast<double>(targets.numel()));
}

void language(const Pass& pass) { language_of(pass, 5, 4); }

// Half precision rounds in other places than the twin does, and the weights then drift apart.
TwinOptions options_for(at::ScalarType dtype, bool recompute) {
  return {.engine = {.compute_dtype = dtype},
          .recompute = recompute,
          .tolerance = dtype == torch::kFloat ? 1e-5 : 0x1p-4};
}

TEST(FusedUnits, MatchThePlainOnesWithRecomputeAccumulationAndFrozenWeights) {
  for (const auto dtype : {torch::kFloat, torch::kBFloat16}) {
    for (const bool recompute : {false, true}) {
      SCOPED_TRACE(detail::concat(dtype, recompute ? ", recomputed" : ""));
      Twins twins(blocks, options_for(dtype, recompute));
      twins.train(language, dtype == torch::kFloat ? 2 : 1);
      twins.both([](Net& net) {
        for (const auto* name : {"table", "layer0.gain", "layer1.a", "layer2.b", "layer2.out"})
          net[name].set_requires_grad(false);
        for (auto& each : net.layer(3).parameters()) each.set_requires_grad(false);
      });
      twins.train(language, 1);
    }
  }
}

// Some processors multiply these by tiles, but for the last chunk and the narrowest layer.
TEST(FusedUnits, MatchThemWithEnoughTokensForTiles) {
  const auto longer = [](const Pass& pass) { language_of(pass, 21, 17); };
  for (const bool recompute : {false, true}) {
    Twins twins(blocks, options_for(torch::kFloat, recompute));
    twins.train(longer, 1);
    twins.both([](Net& net) { net["layer1.a"].set_requires_grad(false); });
    twins.train(longer, 1);
  }
}

TEST(FusedUnits, AWeightsGradientTakesNoMemory) {
  if (world().device_kind() == DeviceKind::kCuda && !uses_doubles())
    GTEST_SKIP() << "Gpu.AHalfPrecisionWeightsGradientTakesNoMemory covers this";
  constexpr std::int64_t kRows = 4096;
  Twins twins([](Net& net) {
    net.add("table", {kRows, kWidth});
    const auto layer = make_layer(
        [](LayerImpl& self, const Tensors& in) { return Tensors{nn::linear(in[0], self["w"])}; });
    layer->add("w", {kRows, kWidth});
    net.push(layer);
  });
  const auto memory = measure_tensors([&] {
    const auto x = nn::embedding((*twins.sharded)["table"], torch::tensor({1}));
    twins.engine.backward(twins.sharded->through(x).sum());
  });
  EXPECT_LT(memory.allocated, kRows * kWidth * 4 / 2);
}

TEST(FusedUnits, HooksAndAutogradGradStillGetTheGradient) {
  Twins twins(blocks);
  twins.both([](Net& net) { net["table"].register_hook([](const Tensor& g) { return g * 3; }); });
  twins.train(language, 1);

  Twins others(blocks);
  const auto table = (*others.sharded)["table"];
  const auto x = others.sharded->input(1);
  EXPECT_TRUE(torch::autograd::grad({nn::linear(x, table).sum()}, {table})[0][5].equal(x[0]));
  EXPECT_TRUE(refuses([&] { nn::linear(x, table).sum().backward(); }, {"engine.backward(loss)"}));
  others.train(language, 1);
}

TEST(DeferredLoss, ByLayerGivesTheSameGradientsForOneMicroBatchsTraffic) {
  for (const auto dtype : {torch::kFloat, torch::kBFloat16, torch::kHalf}) {
    SCOPED_TRACE(c10::toString(dtype));
    auto options = options_for(dtype, dtype != torch::kBFloat16);
    options.engine.initial_loss_scale = 8;
    Twins twins(blocks, options);
    double own = 0;
    twins.accumulate([&](const Pass& pass) {
      Tensors states = {embedded(pass.net), embedded(pass.net), embedded(pass.net)};
      nn::by_layer(std::views::iota(0, 4), states,
                   [&](int layer, Tensor& x) { x = pass.net.call(layer, {x})[0]; });
      const nn::Affine head{pass.net["table"]};
      const auto scales = torch::tensor({{0.5}, {2.0}}).to(device(world()));
      auto expected = states[0].to(torch::kFloat).square().mean();
      nn::DeferredLoss loss;
      loss.add(expected);
      for (const auto& hidden : states) {
        auto targets = random_ids();
        targets[0][1] = -100;
        expected = expected + (plain::losses(hidden, head, targets) * scales).sum();
        loss.add_cross_entropy(hidden, head, targets, scales, {.chunk_tokens = 3});
      }
      if (!is_sharded(head.weight)) return pass.backward(expected, 30);
      own = relative_error(loss.backward(twins.engine, 30), expected);
    });
    EXPECT_LE(own, options.tolerance);
    EXPECT_EQ(twins.watch->seen(Watch::Operation::Kind::kClose).size(), 4);
    // Less the first, which attach has begun.
    EXPECT_EQ(twins.watch->seen(Watch::Operation::Kind::kGather).size(),
              world().size() > 1 ? (2 * 4) - 2 - 1 : 0);
    EXPECT_FALSE(twins.step().skipped());
  }
}

TEST(DeferredLoss, TakesABiasAFrozenHeadAHookAndScalesThatLearn) {
  Twins twins([](Net& net) {
    blocks(net);
    net.add("bias", {kClasses});
    net.add("scales", {5});
  });
  const auto step = [&](const Pass& pass) {
    const auto hidden = pass.net.through(embedded(pass.net));
    const nn::Affine head{pass.net["table"], pass.net["bias"]};
    const auto scales = pass.net["scales"].square();
    if (!is_sharded(head.weight))
      return pass.backward((plain::losses(hidden, head, random_ids()) * scales).sum(), 10);
    nn::DeferredLoss loss;
    loss.add_cross_entropy(hidden, head, random_ids(), scales, {.chunk_tokens = 4});
    loss.backward(twins.engine, 10);
  };
  twins.train(step, 1);
  twins.both([](Net& net) {
    net["scales"].set_requires_grad(false);
    net["table"].register_hook([](const Tensor& g) { return g * 3; });
  });
  twins.train(step, 1);
  twins.both([](Net& net) { net["table"].set_requires_grad(false); });
  twins.train(step, 1);
}

TEST(DeferredLoss, HasAValueUnlessATermWaitsForBackward) {
  const auto hidden = torch::randn({2, 5, kWidth}).to(device(world()));
  const nn::Affine head{torch::randn({kClasses, kWidth}).to(device(world())).requires_grad_()};
  const auto targets = torch::randint(kClasses, {2, 5}).to(device(world()));
  nn::DeferredLoss loss;
  EXPECT_TRUE(refuses([&] { loss.value(); }, {"before any loss"}));
  {
    const torch::NoGradGuard no_grad;
    loss.add_cross_entropy(hidden, head, targets);
    loss.add(hidden.square().sum());
  }
  EXPECT_LE(relative_error(loss.value(),
                           plain::losses(hidden, head, targets).sum() + hidden.square().sum()),
            1e-5);
  loss.add_cross_entropy(hidden, head, targets);
  EXPECT_TRUE(refuses([&] { loss.value(); }, {"only during backward", "NoGradGuard"}));
}

TEST(DeferredLoss, OneThatIsNotFiniteSkipsTheStepAndAnEmptyOneIsRefused) {
  Twins twins(blocks);
  nn::DeferredLoss loss;
  loss.add_cross_entropy(twins.sharded->input(1) * (is_last_rank() ? NAN : 1.F),
                         {(*twins.sharded)["table"]}, random_ids()[0].slice(0, 0, 1));
  loss.backward(twins.engine);
  EXPECT_TRUE(twins.engine.step(*twins.optimizer).skipped());
  EXPECT_TRUE(refuses([&] { loss.backward(twins.engine); }, {"before any loss"}));
}

}  // namespace
}  // namespace tandem::test
