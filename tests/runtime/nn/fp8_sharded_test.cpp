// Layers whose weights an engine holds in FP8, and whose twin casts its own at each use.
#include <limits>

#include "engine/hooks.h"
#include "runtime/nn/fp8.h"
#include "support/libtorch_calls.h"
#include "tandem/fp8.h"
#include "tandem/freeze.h"
#include "tandem/nn.h"
#include "tandem/optim.h"

namespace tandem::test {
namespace {

constexpr std::int64_t kFp8Width = 32;

using Fp8Units = Fp8Test;

nn::Affine layer_of(LayerImpl& self, const char* name, const Tensor& bias = {}) {
  return {.weight = self[name], .bias = bias, .fp8 = detail::owner_of(self[name]) == nullptr};
}

// "odd" stays in bf16, and keeps "gate" and "up" from sharing a scale with "side".
Tensors fp8_block(LayerImpl& self, const Tensors& in) {
  std::vector<nn::Affine> layers = {layer_of(self, "gate"),
                                    layer_of(self, "up", self["bias"]),
                                    {self["odd"]},
                                    layer_of(self, "side")};
  // An engine gives a frozen matrix its own scale. A layer without rows does that for the twin.
  if (layers[0].fp8 && is_frozen(self["gate"]) != is_frozen(self["up"]))
    layers.insert(layers.begin() + 1, {self["odd"].narrow(0, 0, 0)});
  const auto [stream, both] = nn::add_norm_linear(in[0], {}, self["gain"], 0.1, layers);
  auto down = layer_of(self, "down");
  down.lora_a = self["a"];
  down.lora_b = self["b"];
  return {nn::swiglu_linear(both.narrow(1, 4, 96), down) * 0.2 + stream};
}

Build fp8_blocks(const std::vector<const char*>& frozen = {}) {
  return [frozen](Net& net) {
    for (int i = 0; i < 3; ++i) {
      const auto layer = make_layer(fp8_block);
      // Registered in another order than they are joined in.
      layer->add("up", {32, kFp8Width});
      layer->add("gain", {kFp8Width});
      layer->add("gate", {32, kFp8Width});
      layer->add("bias", {32});
      layer->add("odd", {4, kFp8Width});
      layer->add("side", {32, kFp8Width});
      layer->add("down", {kFp8Width, 48});
      layer->add("a", {2, 48});
      layer->add("b", {kFp8Width, 2});
      allow_fp8({(*layer)["gate"], (*layer)["up"]});
      for (const auto* name : {"odd", "side", "down"}) allow_fp8({(*layer)[name]});
      for (const auto* name : frozen) freeze((*layer)[name]);
      net.push(layer);
    }
  };
}

// The ranks have different numbers of tokens, and one layer is called twice.
void through_fp8_blocks(const Pass& pass) {
  pass.backward(score(pass.net.through(random_bf16({15 + pass.rank, kFp8Width}), {0, 1, 1, 2})));
}

// All values are the same on both sides, but the twin rounds its weights' gradients to bf16.
TwinOptions fp8_options(bool recompute = false) {
  return {.engine = {.compute_dtype = torch::kBFloat16, .fp8 = true, .fp8_min_width = 0},
          .recompute = recompute,
          .tolerance = 0x1p-7};
}

TEST_F(Fp8Units, MatchUnshardedLayersWithRecomputeAndAccumulation) {
  for (const bool recompute : {false, true}) {
    SCOPED_TRACE(recompute);
    Twins twins(fp8_blocks(), fp8_options(recompute));
    EXPECT_EQ(twins.engine.fp8_layers().in_fp8, 12);
    twins.train(through_fp8_blocks, 2);
    {
      const torch::NoGradGuard no_grad;
      const auto x = random_bf16({5, kFp8Width});
      EXPECT_TRUE(twins.sharded->through(x).equal(twins.plain->through(x)));
    }
    twins.both([](Net& net) {
      for (const auto* name : {"layer0.gain", "layer1.gate", "layer2.up", "layer2.down"})
        net[name].set_requires_grad(false);
    });
    twins.train(through_fp8_blocks, 1);
  }
}

TEST_F(Fp8Units, MatchThemWithWeightsThatAreFrozenForGood) {
  for (const auto& frozen :
       {std::vector{"gate", "up", "side", "down"}, std::vector{"gate", "odd"}}) {
    Twins twins(fp8_blocks(frozen), fp8_options());
    twins.train(through_fp8_blocks, 1);
  }
}

TEST_F(Fp8Units, ARankWithoutTokensAddsNothing) {
  Twins twins(fp8_blocks(), fp8_options());
  twins.train(
      [](const Pass& pass) {
        const bool is_idle = pass.is_last_rank() && pass.micro == pass.step;
        pass.backward(score(pass.net.through(random_bf16({is_idle ? 0 : 7, kFp8Width}))));
      },
      2);
}

TEST_F(Fp8Units, AValueThatIsNotFiniteSkipsTheStepAndZerosDoNot) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  Twins twins(fp8_blocks(), fp8_options());
  const auto step = [&](double input, double gradient) {
    twins.accumulate([&](const Pass& pass) {
      const auto x = random_bf16({7, kFp8Width}) * (std::isfinite(input) ? input : 1);
      if (pass.is_last_rank()) x[3][5].fill_(input);
      const auto y = pass.net.through(x);
      y.register_hook([&](const Tensor& dy) {  // so that the loss stays finite
        auto changed = dy * (std::isfinite(gradient) ? gradient : 1);
        if (pass.is_last_rank()) changed[3][5].fill_(gradient);
        return changed;
      });
      pass.backward(score(y));
    });
    return twins.step().skipped();
  };
  EXPECT_TRUE(step(kInfinity, 1));
  EXPECT_TRUE(step(1, std::nan("")));
  EXPECT_TRUE(step(1, -kInfinity));
  EXPECT_FALSE(step(0, 1));
  EXPECT_FALSE(step(1, 0));
  twins.train(through_fp8_blocks, 1);
}

struct OneFp8Module {
  explicit OneFp8Module(const Tensor& weight) {
    nn::Linear linear(torch::nn::LinearOptions(weight.size(1), weight.size(0)).bias(false));
    linear->weight.detach().copy_(weight);
    layer = model.register_module("layer", engine.shard(linear));
    engine.attach(model);
  }

  Engine engine{world(), fp8_options().engine};
  torch::nn::Module model;
  Sharded<nn::Linear> layer{nullptr};
};

TEST_F(Fp8Units, AWeightsGradientIsNeverRoundedToBf16) {
  OneFp8Module one(torch::ones({48, 32}));
  torch::manual_seed(0);  // all ranks get the same batches
  auto expected = torch::zeros({48, 32}, torch::kDouble);
  for (int micro = 0; micro < 2; ++micro) {
    const auto x = random_bf16({21, 32}), dy = random_bf16({21, 48});
    one.engine.backward((one.layer(x) * dy).sum());
    expected += rounded_to_fp8(dy).t().mm(rounded_to_fp8(x)).cpu() / 2;
  }
  one.engine.finish_gradients();
  const auto [name, shape, begin, end, slice] = one.engine.named_parameters()[0];
  // bf16 would err by 2^-9.2. A GPU's tensor cores keep about 14 bits of a partial sum.
  EXPECT_LE(relative_error(slice.grad(), expected.flatten().slice(0, begin, end)), 0x1p-11);
}

TEST_F(Fp8Units, AWeightThatIsNotFiniteSkipsTheStepAndOneOfZerosLearns) {
  for (const double value : {0.0, std::nan(""), std::numeric_limits<double>::infinity()}) {
    const auto weight = torch::zeros({16, 32});
    weight[15][31].fill_(value);
    OneFp8Module one(weight);
    SGD optimizer(one.engine.parameters(), {.lr = 0.01});
    const auto x = random_bf16({7, 32});
    const auto step = [&] {
      one.engine.backward(score(one.layer(x)));
      return one.engine.step(optimizer);
    };
    const auto first = step();
    EXPECT_EQ(first.skipped(), value != 0) << value;
    if (value == 0) {
      EXPECT_LT(step().loss(), first.loss());
    }
  }
}

TEST_F(Fp8Units, ASwiGLUTakesTwoProductsInEachDirection) {
  Engine engine(world(), fp8_options().engine);
  torch::nn::Module model;
  auto module = model.register_module("mlp", engine.shard(nn::SwiGLU(32, 48, true)));
  engine.attach(model);
  Tensor y;
  auto calls = libtorch_calls([&] { y = module->forward(random_bf16({5, 32}).requires_grad_()); });
  EXPECT_EQ(calls["aten::_scaled_mm"], 2);
  calls = libtorch_calls([&] { engine.backward(y.sum()); });
  EXPECT_EQ(calls["aten::_scaled_mm"], 4);
  EXPECT_EQ(calls["aten::mm"], 0);
}

}  // namespace
}  // namespace tandem::test
