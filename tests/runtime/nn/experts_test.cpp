// The experts on one rank, without an engine.
#include "tandem/experts.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include "kernels/table.h"
#include "nn/grouped_products.h"
#include "runtime/nn/fused.h"
#include "runtime/nn/plain_experts.h"
#include "support/tensor_memory.h"
#include "tandem/expert_weights.h"
#include "tandem/lora.h"

namespace tandem::test {
namespace {

struct ExpertSizes {
  std::int64_t tokens, width, inner, count;

  /// The input, the router, gate_up and down.
  Shapes shapes() const {
    return {{1, tokens, width}, {count, width}, {count, 2 * inner, width}, {count, width, inner}};
  }
  Tensors random(at::ScalarType dtype = torch::kFloat) const {
    Tensors all;
    for (const auto& shape : shapes())
      all.push_back(on_device(torch::randn(shape) / 2).to(dtype).requires_grad_());
    return all;
  }
};

nn::ExpertWeights expert_weights(const Tensors& in) { return {in[1], in[2], in[3]}; }

Tensor both_results(const nn::ExpertResult& result) {
  return torch::cat({result.output, result.router_logits / 4}, -1);
}

using ExpertForm = nn::ExpertResult (*)(const Tensor&, const nn::ExpertWeights&,
                                        const nn::ExpertOptions&);

class FusedExperts : public Fused {
 protected:
  /// The router's gradient comes through the logits, the gate and up, the activation's gradient and
  /// the logits', and is rounded itself. A sum and a norm add two.
  static constexpr int kRoundings = 5;

  static void expect_right(const ExpertSizes& sizes, const nn::ExpertOptions& options,
                           ExpertForm form = nn::experts) {
    Tensor logits;
    expect_same(
        sizes.shapes(),
        [&](const Tensors& in) {
          const auto result = form(in[0], expert_weights(in), options);
          logits = result.router_logits;
          return both_results(result);
        },
        [&](const Tensors& in) {
          return both_results(plain::experts(in[0], expert_weights(in), options, logits));
        },
        kRoundings);
  }
};

TEST_P(FusedExperts, MatchEveryExpertOnEveryToken) {
  expect_right({21, 16, 8, 4}, {.top_k = 2});
  expect_right({9, 16, 8, 3}, {.top_k = 3, .normalizes = false, .gelu = true});
}

TEST_P(FusedExperts, TakeMoreThanTenExpertsOfWhichSomeGetNoTokens) {
  expect_right({4, 8, 8, 13}, {.top_k = 2, .normalizes = false});
}

TEST_P(FusedExperts, TakeWidthsThatGroupedProductsRefuse) {
  expect_right({11, 7, 3, 5}, {.top_k = 2});
  expect_right({1, 9, 1, 2}, {.top_k = 1, .normalizes = false});
}

TEST_P(FusedExperts, ThePlainFormMatchesToo) {
  expect_right({6, 7, 5, 12}, {.top_k = 3}, nn::plain_experts);
  expect_right({9, 8, 4, 3}, {.top_k = 2, .normalizes = false, .gelu = true}, nn::plain_experts);
}

TEST_P(FusedExperts, FollowASumAndANormWhicheverResultsAreUsed) {
  auto shapes = ExpertSizes{7, 16, 8, 4}.shapes();
  shapes.insert(shapes.end(), {{16}, {1, 7, 16}});
  for (const unsigned used : {1U, 2U, 4U, 7U}) {
    SCOPED_TRACE(used);
    const auto join = [used](const nn::ExpertResult& result) {
      Tensors parts;
      if ((used & 1U) != 0) parts.push_back(result.output);
      if ((used & 2U) != 0) parts.push_back(result.router_logits);
      if ((used & 4U) != 0) parts.push_back(result.stream);
      return torch::cat(parts, -1);
    };
    const auto inputs = [&] {
      Tensors all;
      for (const auto& shape : shapes)
        all.push_back(on_device(torch::randn(shape) / 2).to(GetParam()));
      return all;
    }();
    Tensor logits;
    const auto fused = [&](const Tensors& in) {
      const auto result = nn::add_norm_experts(in[0], in[5], in[4], 0.1, expert_weights(in), {}, 1);
      logits = result.router_logits;
      return join(result);
    };
    const auto reference = [&](const Tensors& in) {
      const auto stream = in[0] + in[5];
      auto result =
          plain::experts(plain::norm(stream, in[4] + 1, 0.1), expert_weights(in), {}, logits);
      result.stream = stream;
      return join(result);
    };
    if (used == 7) return expect_same(shapes, fused, reference, kRoundings + 2);
    const auto actual = evaluate(fused, inputs, GetParam(), ~0U);
    const auto expected = evaluate(reference, inputs, torch::kDouble, ~0U);
    for (std::size_t i = 0; i < actual.size(); ++i) {
      ASSERT_EQ(actual[i].defined(), expected[i].defined()) << i;
      if (!actual[i].defined()) continue;
      EXPECT_LE(relative_error(actual[i], expected[i]), tolerance_of(kRoundings + 2)) << i;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Dtypes, FusedExperts,
                         testing::Values(torch::kFloat, torch::kBFloat16, torch::kHalf),
                         [](const auto& each) { return c10::toString(each.param); });

class Experts : public testing::Test {
 protected:
  void SetUp() override { torch::manual_seed(world().rank()); }

  static Tensors run(const Tensors& inputs, const nn::ExpertOptions& options, ExpertForm form,
                     at::ScalarType dtype = torch::kFloat) {
    Tensors detached;
    for (const auto& each : inputs) detached.push_back(each.detach());
    return evaluate(
        [&](const Tensors& in) { return both_results(form(in[0], expert_weights(in), options)); },
        detached, dtype, ~0U);
  }
  static nn::ExpertResult reference(const Tensor& x, const nn::ExpertWeights& weights,
                                    const nn::ExpertOptions& options) {
    return plain::experts(x, weights, options);
  }
  static void expect_like_reference(const Tensors& inputs, const nn::ExpertOptions& options,
                                    at::ScalarType dtype, double tolerance) {
    const auto expected = run(inputs, options, reference, torch::kDouble);
    for (const auto form : {nn::experts, nn::plain_experts}) {
      const auto actual = run(inputs, options, form, dtype);
      for (std::size_t i = 0; i < actual.size(); ++i)
        EXPECT_LE(relative_error(actual[i], expected[i]), tolerance) << i;
    }
  }
};

TEST_F(Experts, ChooseByTheirOwnLogitsInFp32AndFp64) {
  const auto inputs = ExpertSizes{70, 8, 4, 40}.random();
  expect_like_reference(inputs, {.top_k = 6}, torch::kFloat, 2e-6);
  expect_like_reference(inputs, {.top_k = 6, .normalizes = false}, torch::kDouble, 1e-14);
}

TEST_F(Experts, EqualLogitsSendAllTokensToTheFirstExpertAndNoneIsDropped) {
  const auto inputs = ExpertSizes{300, 8, 4, 5}.random();
  inputs[1].detach().zero_();
  const nn::ExpertOptions options{.top_k = 1, .normalizes = false};
  expect_like_reference(inputs, options, torch::kFloat, 2e-6);
  const auto of_down = run(inputs, options, nn::experts).back();
  EXPECT_TRUE(of_down[0].any().item<bool>());
  EXPECT_FALSE(of_down.slice(0, 1).any().item<bool>());
}

TEST_F(Experts, NoTokensGiveGradientsOfZero) {
  for (const auto dtype : {torch::kFloat, torch::kBFloat16}) {
    for (const auto form : {nn::experts, nn::plain_experts}) {
      const auto results = run(ExpertSizes{0, 8, 8, 3}.random(), {}, form, dtype);
      EXPECT_EQ(results[0].sizes(), (at::IntArrayRef{1, 0, 11}));
      for (const auto& each : results) EXPECT_FALSE(each.any().item<bool>());
    }
  }
}

TEST_F(Experts, ATokenOfNaNSpoilsNoOther) {
  const auto inputs = ExpertSizes{6, 8, 8, 4}.random();
  const auto clean = run(inputs, {}, nn::experts)[0];
  inputs[0].detach()[0][0] = NAN;
  const auto spoiled = run(inputs, {}, nn::experts)[0];
  EXPECT_TRUE(spoiled[0][0].isnan().all().item<bool>());
  EXPECT_LE(relative_error(spoiled.slice(1, 1), clean.slice(1, 1)), 2e-6);
}

TEST_F(Experts, GiveTheSameBitsAtEachRun) {
  const auto inputs = ExpertSizes{uses_doubles() ? 40 : 400, 16, 8, 6}.random();
  for (const auto dtype : {torch::kFloat, torch::kBFloat16}) {
    for (const auto form : {nn::experts, nn::plain_experts})
      EXPECT_TRUE(identical(run(inputs, {3}, form, dtype), run(inputs, {3}, form, dtype)));
  }
}

TEST_F(Experts, TakeStridedOperandsAndAnOutputThatIsEditedInPlace) {
  const auto inputs = ExpertSizes{5, 8, 8, 3}.random();
  const ExpertForm strided = [](const Tensor& x, const nn::ExpertWeights& weights,
                                const nn::ExpertOptions& options) {
    const auto turned = [](const Tensor& each) { return each.mT().contiguous().mT(); };
    auto result = nn::experts(
        turned(x), {turned(weights.router), turned(weights.gate_up), turned(weights.down)},
        options);
    result.output.mul_(2).div_(2);
    return result;
  };
  for (const auto dtype : {torch::kFloat, torch::kBFloat16}) {
    const auto actual = run(inputs, {3}, strided, dtype);
    const auto expected = run(inputs, {3}, nn::experts, dtype);
    for (std::size_t i = 0; i < actual.size(); ++i)
      EXPECT_LE(relative_error(actual[i], expected[i]), dtype == torch::kFloat ? 2e-6 : 0x1p-6);
  }
}

TEST_F(Experts, ASecondBackwardGivesTheSameAndAnEditOfTheLogitsIsRefused) {
  const auto in = ExpertSizes{5, 8, 8, 3}.random();
  const auto result = nn::experts(in[0], expert_weights(in));
  const auto loss = score(result.output);
  loss.backward({}, /*retain_graph=*/true);
  const auto first = in[2].grad().clone();
  loss.backward({}, /*retain_graph=*/true);
  EXPECT_TRUE(in[2].grad().equal(first * 2));
  result.router_logits.add_(1);
  EXPECT_TRUE(refuses<c10::Error>([&] { loss.backward(); }, {"modified by an inplace"}));
}

TEST_F(Experts, TheLogitsNeedNoGradientIfOnlyTheExpertsTrain) {
  const auto in = ExpertSizes{5, 8, 8, 3}.random();
  const auto result = nn::experts(in[0].detach(), {in[1].detach(), in[2], in[3]});
  EXPECT_TRUE(result.output.requires_grad());
  EXPECT_FALSE(result.router_logits.requires_grad());
}

TEST_F(Experts, SaveNeitherTheTokensCopiesNorTheExpertsResults) {
  constexpr std::int64_t kTokens = 32, kWide = 256, kInner = 16, kCount = 8, kTop = 4;
  const auto in = ExpertSizes{kTokens, kWide, kInner, kCount}.random();
  const auto gain = on_device(torch::ones({kWide}));
  nn::ExpertResult result;
  const auto forward = [&] {
    result = nn::add_norm_experts(in[0], {}, gain, 0.1, expert_weights(in), {kTop});
  };
  forward();
  result = {};
  // The output, the logits, the gate and up, and four numbers for each choice.
  EXPECT_LE(measure_device_tensors(forward).kept,
            (4 * kTokens * (kWide + kCount + (kTop * ((2 * kInner) + 4)))) + room_for_scalars());
}

TEST_F(Experts, UnderAutocastAreThePlainForm) {
  const auto in = ExpertSizes{5, 8, 8, 3}.random();
  const auto type = in[0].device().type();
  const auto before = at::autocast::get_autocast_dtype(type);
  at::autocast::set_autocast_enabled(type, true);
  at::autocast::set_autocast_dtype(type, torch::kBFloat16);
  const auto restore = c10::make_scope_exit([&] {
    at::autocast::set_autocast_enabled(type, false);
    at::autocast::set_autocast_dtype(type, before);
    at::autocast::clear_cache();
  });
  const auto gain = torch::ones({8}, in[0].options());
  const auto result = nn::add_norm_experts(in[0], in[0], gain, 0.1, expert_weights(in), {3});
  const auto expected = plain::experts(plain::norm(in[0] * 2, gain, 0.1), expert_weights(in), {3});
  EXPECT_EQ(result.output.scalar_type(), torch::kBFloat16);
  EXPECT_LE(relative_error(result.output, expected.output), 0x1p-6);
  EXPECT_TRUE(result.stream.equal(in[0] * 2));
}

TEST_F(Experts, ApplyTheRoutersAdapter) {
  const auto in = ExpertSizes{9, 8, 4, 5}.random();
  nn::LinearWeights router(in[1]);
  nn::add_lora_to_unit(router, "gate", {.rank = 2, .targets = {"gate"}});
  const auto layer = nn::with_adapter({router.weight});
  layer.lora_b.detach().copy_(torch::randn({5, 2}));
  const auto gradients = [&](const nn::ExpertResult& result) {
    score(both_results(result)).backward();
    Tensors all;
    for (const auto& each : {in[0], layer.lora_a, layer.lora_b})
      all.push_back(std::exchange(each.mutable_grad(), {}));
    return all;
  };
  const auto merged = layer.weight + layer.lora_b.mm(layer.lora_a) * layer.lora_scale;
  const auto expected = gradients(plain::experts(in[0], {merged, in[2], in[3]}, {}));
  for (const auto form : {nn::experts, nn::plain_experts}) {
    const auto actual = gradients(form(in[0], {router.weight, in[2], in[3]}, {}));
    for (std::size_t i = 0; i < actual.size(); ++i)
      EXPECT_LE(relative_error(actual[i], expected[i]), 1e-5) << i;
  }
}

TEST_F(Experts, RefuseWhatDoesNotFit) {
  const auto in = ExpertSizes{5, 8, 4, 3}.random();
  const auto with = [&](const nn::ExpertWeights& weights, std::int64_t top_k = 2) {
    return [&in, weights, top_k] { nn::experts(in[0], weights, {top_k}); };
  };
  EXPECT_TRUE(refuses(with(expert_weights(in), 4), {"[experts] top_k is 4", "use 1 to 3"}));
  EXPECT_TRUE(refuses(with(expert_weights(in), 0), {"top_k is 0"}));
  EXPECT_TRUE(refuses(with({in[1], in[2], {}}), {"undefined"}));
  EXPECT_TRUE(refuses(with({in[1].t(), in[2], in[3]}), {"[8, 3]", "[outputs, 8]"}));
  EXPECT_TRUE(refuses(with({in[1], in[2], in[3].mT()}), {"[3, 4, 8]", "[3, 8, inner width]"}));
  EXPECT_TRUE(refuses(with({in[1], in[2].slice(0, 1), in[3].slice(0, 1)}), {"[2, 8, 8]"}));
  EXPECT_TRUE(refuses([&] { nn::add_norm_experts(in[0], {}, {}, 0.1, expert_weights(in)); },
                      {"[add_norm_experts] the gain"}));
  EXPECT_TRUE(refuses([] { nn::Experts(8, 0, 2); }, {"[Experts]", "inner width 0"}));
  EXPECT_TRUE(refuses([] { nn::Experts(8, 4, 1); }, {"[Experts] top_k is 2"}));
}

TEST_F(Experts, TheModuleHasTransformersNamesAndItsCloneTheMarks) {
  nn::Experts layer(8, 4, 3);
  layer->to(device(world()));
  EXPECT_THAT(layer->named_parameters().keys(),
              testing::ElementsAre("gate.weight", "experts.gate_up_proj", "experts.down_proj"));
  const auto copy = std::dynamic_pointer_cast<nn::ExpertsImpl>(layer->clone());
  const auto [router, gate_up, down] = copy->weights();
  EXPECT_TRUE(holds_experts(gate_up) && holds_experts(down) && !holds_experts(router));
  EXPECT_NE(down.data_ptr(), layer->weights().down.data_ptr());
  const auto x = on_device(torch::randn({2, 3, 8}));
  const auto [output, logits] = copy->forward(x);
  const auto expected = plain::experts(x, layer->weights(), {});
  EXPECT_LE(relative_error(output, expected.output), 2e-6);
  EXPECT_LE(relative_error(logits, expected.router_logits), 2e-6);
}

// Only some GPUs take `_grouped_mm` by themselves.
TEST(GroupedProducts, BothWaysTakeEmptyAndRaggedGroupsOfAnyWidth) {
  const std::vector<std::int64_t> ends = {0, 3, 3, 4, 9, 9};
  const auto on_host = torch::tensor(ends);
  const auto groups = on_device(torch::searchsorted(on_host, torch::arange(9), false, true));
  for (const auto& host_ends : {ends, std::vector<std::int64_t>()}) {
    for (const auto& [outputs, inputs] : {std::pair{8, 16}, {5, 1}, {1, 7}}) {
      const detail::GroupedProducts products{on_device(on_host.to(torch::kInt)), host_ends};
      const auto x = on_device(torch::randn({9, inputs})).requires_grad_();
      const auto weights = on_device(torch::randn({6, outputs, inputs})).requires_grad_();
      const auto dy = on_device(torch::randn({9, outputs}));
      const auto y = (weights.index_select(0, groups) * x.unsqueeze(1)).sum(2);
      y.backward(dy);
      const torch::NoGradGuard no_grad;
      EXPECT_LE(relative_error(products.forward(x, weights), y), 2e-6);
      EXPECT_LE(relative_error(products.input_gradient(dy, weights), x.grad()), 2e-6);
      const auto place = torch::full_like(weights, NAN);
      products.weight_gradient(dy, x, {place, false});
      EXPECT_LE(relative_error(place, weights.grad()), 2e-6);
      products.weight_gradient(dy, x, {place, true});
      EXPECT_LE(relative_error(place, weights.grad() * 2), 2e-6);
    }
  }
}

TEST(GroupedProducts, AnExpertWithoutTokensGetsZeroWhateverTheProductLeftThere) {
  const auto gradient = on_device(torch::tensor({{NAN, 1.F}, {2.F, 3.F}, {INFINITY, NAN}}));
  const auto ends = on_device(torch::tensor({0, 2, 2}, torch::kInt));
  const auto half = gradient.to(torch::kBFloat16);
  for (const bool adds : {false, true}) {
    const auto place = torch::full_like(gradient, 10);
    detail::kernels::expert_table_for(half).store_expert_gradient(half, ends, {place, adds});
    EXPECT_TRUE(
        place.cpu().equal(torch::tensor({{0.F, 0.F}, {2.F, 3.F}, {0.F, 0.F}}) + (adds ? 10 : 0)));
  }
}

}  // namespace
}  // namespace tandem::test
