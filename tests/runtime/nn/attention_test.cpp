#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/utils.h>

#include <random>

#include "kernels/choice.h"
#include "nn/attention_routes.h"
#include "nn/plan_policy.h"
#include "support/libtorch_calls.h"
#include "support/tensor_memory.h"
#include "support/twins.h"
#include "tandem/collectives.h"
#include "tandem/nn.h"

namespace tandem::test {
namespace {

using nn::AttentionOptions;

Tensor mask_of(std::int64_t batch, std::int64_t length, const AttentionOptions& options) {
  std::vector<std::size_t> document;
  for (std::size_t i = 0; i < options.documents.size(); ++i)
    document.insert(document.end(), options.documents[i], i);
  document.resize(batch * length);
  auto mask = torch::zeros({batch, 1, length, length}, torch::kBool);
  auto* seen = mask.data_ptr<bool>();
  for (std::int64_t token = 0; token < batch * length; ++token) {
    for (std::int64_t other = token / length * length, i = 0; i < length; ++i, ++other) {
      *seen++ = document[token] == document[other] && (!options.causal || other <= token) &&
                (options.window == 0 || token - other < options.window);
    }
  }
  return mask;
}

void expect_masked_result(at::ScalarType dtype, std::int64_t batch, std::int64_t length,
                          std::int64_t size, const AttentionOptions& options) {
  Tensors ours;
  Tensors exact;
  for (const int heads : {6, 2, 2}) {
    const auto x = torch::randn({batch, heads, length, size}).to(dtype);
    exact.push_back(x.to(torch::kDouble).requires_grad_());
    ours.push_back(x.to(device(world())).requires_grad_());
  }
  const auto dy = torch::randn(ours[0].sizes()).to(dtype);
  const auto with_gradients = [&](const Tensor& y, const Tensors& inputs) {
    auto all = torch::autograd::grad({y}, inputs, {dy.to(y.options())});
    all.push_back(y.detach());
    for (auto& each : all) each = each.to(torch::kCPU, torch::kDouble).flatten();
    return all;
  };
  const auto expected =
      with_gradients(torch::scaled_dot_product_attention(exact[0], exact[1], exact[2],
                                                         mask_of(batch, length, options), 0, false,
                                                         options.scale, true),
                     exact);
  const auto actual = with_gradients(nn::attention(ours[0], ours[1], ours[2], options), ours);
  // Four roundings, as for the other layers.
  // Where each token sees only itself, two gradients are 0.
  const double tolerance = dtype == torch::kFloat      ? 1e-5
                           : dtype == torch::kBFloat16 ? 0x1p-6
                                                       : 0x1p-9;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const auto magnitude = torch::maximum(expected[i].norm(), expected[3].norm());
    EXPECT_LE(((actual[i] - expected[i]).norm() / magnitude).item<double>(), tolerance) << i;
  }
}

TEST(Attention, MatchesAMaskForAnyWindowAndDocuments) {
  std::mt19937 random(world().rank());
  torch::manual_seed(world().rank());
  const auto pick = [&](const std::vector<std::int64_t>& values) {
    return values[random() % values.size()];
  };
  for (int i = 0; i < 30; ++i) {
    const auto batch = pick({1, 3}), length = pick({1, 2, 17, 70}), size = pick({6, 16, 40});
    AttentionOptions options{.causal = i % 5 != 0};
    if (options.causal) options.window = pick({0, 1, 5, 17, 100});
    if (i % 4 == 0) options.scale = 0.2;
    for (std::int64_t left = i % 2 * batch * length; left > 0; left -= options.documents.back())
      options.documents.push_back(std::min(pick({1, 4, 30, 70}), 1 + ((left - 1) % length)));
    SCOPED_TRACE(i);
    expect_masked_result(std::array{torch::kFloat, torch::kBFloat16, torch::kHalf}[i % 3], batch,
                         length, size, options);
  }
  for (const auto& [name, cause] : detail::kernels::faults())
    ADD_FAILURE() << name << ": " << cause;
}

TEST(Attention, AWindowSpansSeveralBlocksOfQueries) {
  torch::manual_seed(0);
  expect_masked_result(torch::kFloat, 1, 1100, 4, {.window = 37});
}

TEST(Attention, ARowOfDocumentsCostsInProportionToItsLength) {
  const auto allocated = [](int repeats, std::int64_t window) {
    AttentionOptions options{.window = window};
    for (int i = 0; i < repeats; ++i)
      options.documents.insert(options.documents.end(), {3, 41, 1, 19});
    const auto x = torch::ones({1, 64 * repeats, 2, 8}).transpose(1, 2).requires_grad_();
    const auto run = [&] { nn::attention(x, x, x, options).sum().backward(); };
    return measure_tensors(run).allocated;
  };
  for (const int window : {0, 16}) {
    allocated(1, window);  // for the route's check
    EXPECT_LE(allocated(32, window), 9 * allocated(4, window));
  }
}

TEST(Attention, OnAGpuMasksAndNewLengthsTakeThePackedForm) {
  if (!world().has_fast_bf16()) GTEST_SKIP() << "needs a GPU or the doubles";
  const auto calls = [](std::int64_t length, const AttentionOptions& options) {
    const auto x =
        torch::ones({1, length, 2, 8}, torch::dtype(torch::kBFloat16).device(device(world())))
            .transpose(1, 2);
    nn::attention(x, x, x, options);
    auto counts = libtorch_calls([&] { nn::attention(x, x, x, options); });
    // These send the documents' bounds to the device.
    for (const auto* name : {"aten::_to_copy", "aten::copy_"}) counts.erase(name);
    return counts;
  };
  const std::map<std::string, int> packed = {{"aten::_flash_attention_forward", 1}};
  EXPECT_EQ(calls(20, {.window = 3}), packed);
  EXPECT_EQ(calls(20, {.documents = {5, 15}}), packed);
  calls(20, {});
  for (const int length : {21, 22, 23}) EXPECT_EQ(calls(length, {}), packed);
  for (int i = 0; i < detail::PlanPolicy::kCallsForAPlan / 2; ++i) calls(24, {});
  EXPECT_EQ(calls(24, {}), (std::map<std::string, int>{{"aten::scaled_dot_product_attention", 1}}));
  const Engine exact(world(), {.deterministic = true});
  EXPECT_EQ(calls(24, {}), packed) << "whatever came before";
}

TEST(Attention, OnlyTheFirstShapeAndAFewFrequentOnesGetAPlan) {
  using detail::PlanPolicy;
  PlanPolicy policy;
  EXPECT_TRUE(policy.admits({0}));
  for (int length = 1; length < 10000; ++length) ASSERT_FALSE(policy.admits({length}));
  int plans = 1;
  for (int length = -100; length < 0; ++length) {
    for (int call = 1; call < PlanPolicy::kCallsForAPlan; ++call)
      ASSERT_FALSE(policy.admits({length}));
    plans += policy.admits({length}) ? 1 : 0;
  }
  EXPECT_EQ(plans, PlanPolicy::kMostPlans);
  EXPECT_TRUE(policy.admits({0}) && policy.admits({-100}));
}

TEST(Attention, ARoutesCheckFindsAWrongMaskScaleOrGradient) {
  using detail::AttentionRoute;
  using detail::Heads;
  static std::function<void(Heads&, AttentionOptions&)> spoil;
  const auto spoilt = [](const Heads& right_heads, const AttentionOptions& right_options) {
    auto heads = right_heads;
    auto options = right_options;
    spoil(heads, options);
    return detail::kUnfusedAttention.run(heads, options);
  };
  const auto like =
      torch::ones({1, 1, 1, 16}, torch::dtype(torch::kBFloat16).device(device(world())));
  detail::kUnfusedAttention.check(like);
  detail::kBlockAttention.check(like);
  const decltype(spoil) faults[] = {
      [](Heads&, AttentionOptions& options) { options.window += options.window > 0 ? 1 : 0; },
      [](Heads&, AttentionOptions& options) { options.documents.clear(); },
      [](Heads&, AttentionOptions& options) { options.scale.reset(); },
      [](Heads& heads, AttentionOptions&) {
        heads.key = heads.key.detach() + (heads.key - heads.key.detach()) * 1.05;
      }};
  for (const auto& fault : faults) {
    spoil = fault;
    EXPECT_TRUE(
        refuses([&] { AttentionRoute{"spoilt", spoilt, true}.check(like); }, {"masked reference"}));
  }
}

TEST(Attention, FollowsAutocastAndTakesNoTokens) {
  const auto none = torch::ones({2, 2, 0, 4}, device(world()));
  EXPECT_EQ(nn::attention(none, none, none, {.window = 2}).sizes(), none.sizes());
  const auto restore =
      c10::make_scope_exit([] { at::autocast::set_autocast_enabled(at::kCPU, false); });
  at::autocast::set_autocast_enabled(at::kCPU, true);
  const auto x = torch::ones({1, 1, 3, 8});
  EXPECT_EQ(nn::attention(x, x, x.to(torch::kBFloat16)).scalar_type(), torch::kBFloat16);
}

TEST(Attention, MistakesAreNamed) {
  const auto x = torch::ones({2, 4, 5, 8});
  const auto with = [&](const AttentionOptions& options) {
    return [=] { nn::attention(x, x, x, options); };
  };
  const auto three = x.slice(1, 1);
  EXPECT_TRUE(refuses([&] { nn::attention(x, three, three); }, {"[2, 3, 5, 8]", "divisor"}));
  EXPECT_TRUE(refuses([&] { nn::attention(x[0], x[0], x[0]); }, {"[batch, heads, length, size]"}));
  EXPECT_TRUE(
      refuses([&] { nn::attention(x, x, x.to(torch::kHalf)); }, {"one floating-point dtype"}));
  EXPECT_TRUE(refuses(with({.window = -1}), {"window is -1"}));
  EXPECT_TRUE(refuses(with({.causal = false, .window = 2}), {"needs causal"}));
  EXPECT_TRUE(refuses(with({.scale = NAN}), {"scale is nan"}));
  EXPECT_TRUE(refuses(with({.documents = {3, 3, 4}}), {"document 1 has 3", "2 left"}));
  EXPECT_TRUE(refuses(with({.documents = {5, 0, 5}}), {"document 1 has 0"}));
  EXPECT_TRUE(refuses(with({.documents = {5, 5, 1}}), {"document 2 has 1", "0 left"}));
  EXPECT_TRUE(refuses(with({.documents = {5, 4}}), {"have 9 tokens", "2 rows of 5"}));
}

}  // namespace
}  // namespace tandem::test
