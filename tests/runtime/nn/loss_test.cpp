// The chunked cross-entropy, without an engine and with its head in a unit.
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include "kernels/table.h"
#include "runtime/nn/fused.h"
#include "runtime/nn/plain.h"
#include "support/libtorch_calls.h"
#include "tandem/fp8.h"
#include "tandem/nn.h"

namespace tandem::test {
namespace {

TEST_P(Fused, CrossEntropyIsTheSameInAnyChunks) {
  auto targets = on_device(torch::randint(1031, {3, 7}));
  targets[1].slice(0, 2, 5).fill_(-100);
  for (const int chunk : {0, 1, 8}) {
    expect_same(
        {{3, 7, 9}, {1031, 9}, {1031}},
        [&](auto& in) {
          return nn::linear_cross_entropy(in[0], {in[1], in[2]}, targets, {.chunk_tokens = chunk});
        },
        [&](auto& in) { return plain::losses(in[0], {in[1], in[2]}, targets); });
  }
}

TEST_P(Fused, CrossEntropyScalesAndCapsTheLogits) {
  auto targets = on_device(torch::randint(131, {3, 7}));
  targets[1].slice(0, 2, 5).fill_(-100);
  for (const auto& options : std::vector<nn::CrossEntropyOptions>{
           {.logit_scale = 0.3}, {.soft_cap = 1.5}, {.logit_scale = 2, .soft_cap = 3}}) {
    expect_same(
        {{3, 7, 9}, {131, 9}, {131}},
        [&](auto& in) { return nn::linear_cross_entropy(in[0], {in[1], in[2]}, targets, options); },
        [&](auto& in) { return plain::losses(in[0], {in[1], in[2]}, targets, options); });
  }
}

TEST_P(Fused, CrossEntropyTakesAnAdapterAndAnyBoundOnTheTargetsThatCount) {
  const auto head = [](const Tensors& in) { return nn::Affine{in[1], {}, in[2], in[3], 0.75}; };
  for (const int ignored : {0, 6, 14}) {
    auto targets = torch::randint(67, {14});
    targets.index_fill_(0, torch::randperm(14).slice(0, 0, ignored), -100);
    targets = on_device(targets.view({2, 7}));
    for (const int spare : {0, 2}) {
      expect_same(
          {{2, 7, 9}, {67, 9}, {3, 9}, {67, 3}},
          [&](auto& in) {
            return nn::linear_cross_entropy(
                in[0], head(in), targets,
                {.chunk_tokens = 5, .counted_targets = 14 - ignored + spare});
          },
          [&](auto& in) { return plain::losses(in[0], head(in), targets); });
    }
  }
}

TEST(FusedLayers, IgnoredTargetsGetNoLogits) {
  const auto hidden = on_device(torch::randn({40, 8}));
  const auto head = on_device(torch::randn({8, 8}));
  auto targets = on_device(torch::full({40}, -100));
  targets.slice(0, 3, 40, 5).fill_(2);
  auto calls = libtorch_calls([&] {
    nn::linear_cross_entropy(hidden, {head}, targets, {.chunk_tokens = 4, .counted_targets = 8});
  });
  EXPECT_EQ(calls["aten::mm"], 2);
}

TEST(FusedLayers, UnderAutocastTheLossKeepsItsAdapterAndItsOptions) {
  if (world().device_kind() == DeviceKind::kCuda) GTEST_SKIP() << "it would be a fallback";
  torch::manual_seed(0);
  const auto hidden = torch::randn({6, 8});
  const nn::Affine head{torch::randn({9, 8}), {}, torch::randn({2, 8}), torch::randn({9, 2}), 0.5};
  const auto targets = torch::randint(9, {6});
  const nn::CrossEntropyOptions options{.logit_scale = 0.5, .soft_cap = 2};
  const auto restore =
      c10::make_scope_exit([] { at::autocast::set_autocast_enabled(at::kCPU, false); });
  const auto expected = plain::losses(hidden, head, targets, options);
  at::autocast::set_autocast_enabled(at::kCPU, true);
  EXPECT_LE(relative_error(nn::linear_cross_entropy(hidden, head, targets, options), expected),
            0x1p-6);
}

TEST(FusedLayers, MistakesInALossesOptionsAreNamed) {
  const auto with = [](const nn::CrossEntropyOptions& options) {
    return [=] {
      nn::linear_cross_entropy(torch::ones({3, 4}), {torch::ones({5, 4})},
                               torch::tensor({1, -100, 2}), options);
    };
  };
  EXPECT_TRUE(refuses(with({.logit_scale = 0}), {"logit_scale is 0", "positive"}));
  EXPECT_TRUE(refuses(with({.soft_cap = -1}), {"soft_cap is -1", "0 for none"}));
  EXPECT_TRUE(refuses(with({.counted_targets = -1}), {"counted_targets is negative"}));
  EXPECT_TRUE(refuses(with({.counted_targets = 1}), {"counted_targets is 1", "2 targets"}));
}

constexpr std::int64_t kHeadClasses = 23;

// The last layer's forward only multiplies by its gain. The loss takes its other two parameters.
void with_head_unit(Net& net) {
  net.fill(3);
  const auto head =
      make_layer([](LayerImpl& self, const Tensors& in) { return Tensors{in[0] * self["gain"]}; });
  head->add("gain", {kWidth});
  head->add("weight", {kHeadClasses, kWidth});
  head->add("bias", {kHeadClasses});
  net.push(head);
}

nn::Affine head_in_unit(const Net& net) { return {net["layer3.weight"], net["layer3.bias"]}; }

TEST(HeadInAUnit, GetsThePlainGradientsFromBothCrossEntropies) {
  for (const bool recompute : {false, true}) {
    Twins twins(with_head_unit, {.recompute = recompute});
    const auto step = [&](const Pass& pass) {
      const auto head = head_in_unit(pass.net);
      const auto first = pass.net.through(pass.net.input(5));
      const auto second = pass.net.through(pass.net.input(5), {1, 0});
      const auto targets = on_device(torch::randint(kHeadClasses, {5}));
      if (&pass.net != twins.sharded.get()) {
        return pass.backward(plain::losses(first, head, targets).sum() +
                             score(plain::losses(second, head, targets)));
      }
      nn::DeferredLoss loss;
      loss.add_cross_entropy(first, head, targets, {}, {.chunk_tokens = 2});
      loss.add(score(nn::linear_cross_entropy(second, head, targets)));
      loss.backward(twins.engine);
    };
    twins.train(step, 2);
    twins.both([](Net& net) { net["layer3.weight"].set_requires_grad(false); });
    twins.train(step, 1);
  }
}

TEST(HeadInAUnit, ReportsItsLossAndIsRefusedInsideAnotherUnit) {
  Twins twins([](Net& net) {
    with_head_unit(net);
    net.push(make_layer([&net](LayerImpl& /*self*/, const Tensors& in) {
      return Tensors{nn::linear_cross_entropy(in[0], head_in_unit(net), in[1])};
    }));
  });
  torch::manual_seed(1);
  const auto hidden = twins.sharded->input(5);
  const auto targets = on_device(torch::randint(kHeadClasses, {5}));
  nn::DeferredLoss loss;
  loss.add_cross_entropy(hidden, head_in_unit(*twins.sharded), targets);
  const auto expected = plain::losses(hidden, head_in_unit(*twins.plain), targets).sum();
  EXPECT_LE(relative_error(loss.backward(twins.engine), expected), 1e-5);
  EXPECT_NEAR(twins.engine.step(*twins.optimizer).loss(), expected.item<double>(), 1e-4);
  EXPECT_TRUE(refuses([&] { twins.sharded->call(4, {hidden, targets}); }, {"units do not nest"}));
}

TEST(HeadInAUnit, IsRefusedInFp8WithTheRemedy) {
  if (!detail::kernels::has_fp8(device(world()))) GTEST_SKIP() << "this GPU has no FP8";
  const auto hidden = on_device(torch::randn({4, 16})).to(torch::kBFloat16);
  const auto targets = on_device(torch::randint(32, {4}));
  Engine engine(world(), {.compute_dtype = torch::kBFloat16, .fp8 = true, .fp8_min_width = 0});
  torch::nn::Module model;
  const nn::Linear forbidden(16, 32);
  forbid_fp8(*forbidden);
  const auto in_bf16 = model.register_module("in_bf16", engine.shard(forbidden));
  const auto in_fp8 = model.register_module("in_fp8", engine.shard(nn::Linear(16, 32)));
  engine.attach(model);
  const auto loss_of = [&](const nn::Affine& head) {
    return nn::linear_cross_entropy(hidden, head, targets);
  };
  EXPECT_TRUE(refuses([&] { loss_of({in_fp8->weight}); }, {"[32, 16]", "forbid_fp8"}));
  EXPECT_TRUE(refuses([&] { loss_of({.weight = in_bf16->weight, .fp8 = true}); }, {"fp8 set"}));
  EXPECT_TRUE(loss_of({in_bf16->weight}).isfinite().all().item<bool>());
}

}  // namespace
}  // namespace tandem::test
