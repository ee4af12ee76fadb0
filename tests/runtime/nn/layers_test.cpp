// The fused layers without an engine.
#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/utils.h>

#include "runtime/nn/fused.h"
#include "runtime/nn/plain.h"
#include "support/tensor_memory.h"
#include "support/twins.h"
#include "tandem/collectives.h"

namespace tandem::test {
namespace {

// On the CPU, fp16 takes libtorch's kernels.
INSTANTIATE_TEST_SUITE_P(, Fused, testing::Values(torch::kFloat, torch::kBFloat16, torch::kHalf),
                         [](const auto& each) { return c10::toString(each.param); });

TEST_P(Fused, LinearTakesAnyLeadingDimensionsAndStrides) {
  for (const auto& shape : Shapes{{13}, {5, 13}, {3, 1, 13}, {0, 13}}) {
    expect_same(
        {shape, {7, 13}, {7}}, [](auto& in) { return nn::linear(in[0], in[1], in[2]); },
        [](auto& in) { return torch::linear(in[0], in[1], in[2]); });
  }
  expect_same(
      {{13, 5, 3}, {13, 7}}, [](auto& in) { return nn::linear(in[0].transpose(0, 2), in[1].t()); },
      [](auto& in) { return torch::linear(in[0].transpose(0, 2), in[1].t()); });
}

TEST_P(Fused, JoinedMatricesMayBeNeighboursOrNotAndRepeat) {
  const auto layers = [](const Tensors& in) {
    const auto rows = in[1].split_with_sizes({3, 5, 2});
    return std::vector<nn::Affine>{{rows[0]}, {rows[1]}, {in[2], in[3]}, {rows[2]}, {in[2]}};
  };
  expect_same(
      {{2, 9, 13}, {10, 13}, {4, 13}, {4}},
      [&](auto& in) { return nn::joined_linear(in[0], layers(in)); },
      [&](auto& in) { return plain::joined(in[0], layers(in)); });
}

// Small products are left to libtorch on every processor.
TEST_P(Fused, LargerProductsMayGoByTiles) {
  const auto layers = [](const Tensors& in) {
    return std::vector<nn::Affine>{{in[1], in[2]}, {in[3]}};
  };
  expect_same(
      {{3, 19, 37}, {70, 37}, {70}, {21, 37}},
      [&](auto& in) { return nn::joined_linear(in[0], layers(in)); },
      [&](auto& in) { return plain::joined(in[0], layers(in)); });
  const auto targets = on_device(torch::randint(131, {57}));
  expect_same(
      {{57, 19}, {131, 19}},
      [&](auto& in) {
        return nn::linear_cross_entropy(in[0], {in[1]}, targets, {.chunk_tokens = 23});
      },
      [&](auto& in) { return plain::losses(in[0], {in[1]}, targets); });
}

TEST_P(Fused, AnEmbeddingAddsRepeatsAndSkipsPadding) {
  const auto ids = on_device(torch::tensor({{1, 4, 4}, {0, 4, 2}}));
  for (const int padding : {-1, 2}) {
    expect_same(
        {{6, 11}}, [&](auto& in) { return nn::embedding(in[0], ids, padding).mul_(2); },
        [&](auto& in) { return torch::embedding(in[0], ids, padding) * 2; });
  }
}

TEST_P(Fused, NormAloneAndBeforeAProduct) {
  for (const std::int64_t width : {3, 37, 1100}) {
    expect_same(
        {{width, 67, 2}, {width}},
        [](auto& in) { return nn::rms_norm(in[0].transpose(0, 2), in[1], 0.1); },
        [](auto& in) { return plain::norm(in[0].transpose(0, 2), in[1], 0.1); });
  }
  expect_same(
      {{3, 23, 37}, {37}, {5, 37}, {6, 37}},
      [](auto& in) { return nn::norm_linear(in[0], in[1], 0.1, {{in[2]}, {in[3]}}); },
      [](auto& in) { return plain::joined(plain::norm(in[0], in[1], 0.1), {{in[2]}, {in[3]}}); });
}

TEST_P(Fused, AGainTakesAnOffset) {
  for (const std::int64_t width : {37, 40}) {
    expect_same(
        {{2, 5, width}, {2, 5, width}, {width}, {6, width}},
        [](auto& in) {
          const auto branch = nn::rms_norm(in[1], in[2], 0.1, 1).mul_(2);
          const auto [stream, y] = nn::add_norm_linear(in[0], branch, in[2], 0.1, {{in[3]}}, 1);
          return y + nn::norm_linear(stream, in[2], 0.1, {{in[3]}}, 1);
        },
        [](auto& in) {
          const auto stream = in[0] + plain::norm(in[1], in[2] + 1, 0.1) * 2;
          return torch::linear(plain::norm(stream, in[2] + 1, 0.1), in[3]) * 2;
        });
  }
}

// In bf16 the offset and this gain would sum to 0, where they leave 2^-10.
TEST(FusedLayers, AGainsOffsetIsAddedInFp32) {
  if (world().device_kind() == DeviceKind::kCuda && !world().has_fast_bf16()) GTEST_SKIP();
  const auto x = on_device(torch::ones({1, 8}, torch::kBFloat16));
  EXPECT_EQ(nn::rms_norm(x, -x[0], 0, 1 + 0x1p-10)[0][0].item<double>(), 0x1p-10);
}

TEST_P(Fused, GeGluAloneAndBeforeAProduct) {
  for (const int spread : {4, 128}) {
    expect_same(
        {{3, 7, 2 * 37}}, [&](auto& in) { return nn::geglu(in[0] * spread) / spread; },
        [&](auto& in) { return plain::geglu(in[0] * spread) / spread; });
  }
  expect_same(
      {{3, 7, 2 * 40}, {5, 40}, {5}},
      [](auto& in) { return nn::geglu_linear(in[0], {in[1], in[2]}); },
      [](auto& in) { return torch::linear(plain::geglu(in[0]), in[1], in[2]); });
}

TEST_P(Fused, TheResidualSumJoinsTheNorm) {
  for (const bool has_branch : {true, false}) {
    // Without a branch, that input is used beside the call.
    const auto join = [&](const Tensor& stream, const Tensor& y, const Tensor& branch) {
      return torch::cat({has_branch ? stream : stream * branch, y}, -1);
    };
    expect_same(
        {{3, 5, 40}, {3, 5, 40}, {40}, {7, 40}},
        [&](auto& in) {
          const auto [stream, y] =
              nn::add_norm_linear(in[0], has_branch ? in[1] : Tensor(), in[2], 0.1, {{in[3]}});
          return join(stream, y, in[1]);
        },
        [&](auto& in) {
          const Tensor stream = has_branch ? in[0] + in[1] : in[0];
          return join(stream, torch::linear(plain::norm(stream, in[2], 0.1), in[3]), in[1]);
        });
  }
  // What only an unused result depends on gets no gradient, and so no weight decay.
  const auto result = [](const Tensors& in, int which) {
    return nn::add_norm_linear(in[0], in[1], in[2], 0.1, {{in[3]}})[which];
  };
  Tensors in;
  for (const auto& shape : Shapes{{2, 8}, {2, 8}, {8}, {3, 8}})
    in.push_back(on_device(torch::randn(shape)));
  const auto stream_alone =
      evaluate([&](auto& each) { return result(each, 0); }, in, GetParam(), ~0U);
  EXPECT_TRUE(stream_alone[1].equal(stream_alone[2]) && stream_alone[1].any().item<bool>());
  EXPECT_FALSE(stream_alone[3].defined() || stream_alone[4].defined());
  expect_same(
      {{2, 8}, {2, 8}, {8}, {3, 8}}, [&](auto& each) { return result(each, 1); },
      [](auto& each) {
        return torch::linear(plain::norm(each[0] + each[1], each[2], 0.1), each[3]);
      });
}

TEST_P(Fused, SwiGluAloneAndBeforeAProduct) {
  for (const int spread : {4, 128}) {
    expect_same(
        {{3, 7, 2 * 37}}, [&](auto& in) { return nn::swiglu(in[0] * spread) / spread; },
        [&](auto& in) { return plain::swiglu(in[0] * spread) / spread; });
  }
  expect_same(
      {{3, 7, 2 * 37}, {5, 37}, {5}},
      [](auto& in) { return nn::swiglu_linear(in[0], in[1], in[2]); },
      [](auto& in) { return torch::linear(plain::swiglu(in[0]), in[1], in[2]); });
}

TEST_P(Fused, NoTokensAndAConstantLossGiveGradientsOfZero) {
  const auto weight = on_device(torch::ones({6, 6})).to(GetParam()).requires_grad_();
  const auto none = on_device(torch::zeros({0}, torch::kLong));
  const auto x = nn::norm_linear(nn::embedding(weight, none), weight[0], 0.1, {{weight}, {weight}});
  nn::linear_cross_entropy(nn::swiglu_linear(x, weight), {weight}, none).sum().backward();
  nn::swiglu(weight).sgn().sum().backward();
  EXPECT_TRUE(weight.grad().eq(0).all().item<bool>());
}

TEST_P(Fused, WhatIsNotFiniteStaysVisible) {
  for (const double bad : {NAN, INFINITY}) {
    const auto x = on_device(torch::ones({1, 40})).to(GetParam());
    const auto ones = x.clone();
    x[0][3] = bad;
    const auto is_finite = [](const Tensor& y) { return y.isfinite().all().item<bool>(); };
    EXPECT_FALSE(is_finite(nn::swiglu(x)));
    EXPECT_FALSE(is_finite(nn::geglu(x)));
    EXPECT_FALSE(is_finite(nn::rms_norm(x, ones[0], 1e-5)));
    EXPECT_FALSE(is_finite(
        nn::linear_cross_entropy(ones.slice(1, 0, 1), {x.t()}, on_device(torch::tensor({0})))));
  }
}

TEST(FusedLayers, ThreadsDoNotChangeTheirLoops) {
  const Tensors inputs = {torch::randn({700, 512}), torch::randn({256})};
  const auto with_threads = [&](int threads) {
    const auto restore =
        c10::make_scope_exit([n = at::get_num_threads()] { at::set_num_threads(n); });
    at::set_num_threads(threads);
    return evaluate([](auto& in) { return nn::rms_norm(nn::swiglu(in[0]), in[1], 1e-5); }, inputs,
                    torch::kFloat, ~0U);
  };
  EXPECT_TRUE(identical(with_threads(1), with_threads(3)));
}

TEST(FusedLayers, AFrozenWeightDoesNotKeepItsInput) {
  auto x = torch::ones({3, 4}).requires_grad_() * 2;
  const auto storage = x.storage().getWeakStorageImpl();
  const auto y = nn::linear(std::exchange(x, {}), torch::ones({5, 4}));
  EXPECT_TRUE(y.requires_grad());
  EXPECT_TRUE(storage.expired());
}

TEST(FusedLayers, TheFullLogitsNeverExist) {
  const auto hidden = torch::randn({512, 4}).requires_grad_();
  const auto head = torch::randn({1000, 4}).requires_grad_();
  const auto targets = torch::randint(1000, {512});
  const auto memory = measure_tensors([&] {
    nn::linear_cross_entropy(hidden, {head}, targets, {.chunk_tokens = 32}).sum().backward();
  });
  EXPECT_LT(memory.peak, 512 * 1000 * 4 / 10);
}

TEST(FusedLayers, ModulesStandInForLibtorchs) {
  torch::manual_seed(0);
  const auto options = torch::nn::EmbeddingOptions(9, 6).padding_idx(-2);
  torch::nn::Embedding stock_table(options);
  torch::nn::Linear stock(6, 6);
  torch::manual_seed(0);
  nn::Embedding table(options);
  const nn::Linear original(6, 6);
  nn::Linear copy(std::dynamic_pointer_cast<nn::LinearImpl>(original->clone()));
  const auto ids = torch::tensor({7, 1});
  score(stock(stock_table(ids))).backward();
  score(copy(table(ids))).backward();
  EXPECT_LE(relative_error(table->weight.grad(), stock_table->weight.grad()), 1e-6);
  EXPECT_LE(relative_error(copy->weight.grad(), stock->weight.grad()), 1e-6);
  EXPECT_FALSE(original->weight.grad().defined());

  nn::RMSNorm norm(6, 0.5);
  nn::SwiGLU mlp(6, 5, true);
  const auto x = torch::randn({3, 6});
  const auto y = plain::norm(x, torch::ones({6}), 0.5);
  EXPECT_LE(relative_error(mlp(norm(x)),
                           mlp->down_proj(torch::silu(mlp->gate_proj(y)) * mlp->up_proj(y))),
            1e-6);
}

TEST(FusedLayers, UnderAutocastTheyAreLibtorchsOwn) {
  const auto x = torch::randn({3, 8});
  const auto weight = torch::randn({8, 8}).requires_grad_();
  const auto restore = c10::make_scope_exit([] {
    at::autocast::set_autocast_enabled(at::kCPU, false);
    at::autocast::clear_cache();
  });
  at::autocast::set_autocast_enabled(at::kCPU, true);
  const auto y = nn::norm_linear(x, x[0], 0.1, {{weight}});
  EXPECT_EQ(y.scalar_type(), torch::kBFloat16);
  EXPECT_TRUE(y.equal(torch::linear(plain::norm(x, x[0], 0.1), weight)));
}

TEST(FusedLayers, MistakesAreNamed) {
  const auto x = torch::ones({2, 3, 6}).requires_grad_();
  const auto table = torch::ones({3, 2});
  const auto head = torch::ones({4, 6});
  EXPECT_TRUE(refuses([&] { nn::linear(x, table); }, {"[linear]", "[3, 2]", "[outputs, 6]"}));
  EXPECT_TRUE(refuses([&] { nn::linear(x, head, table[0]); }, {"bias is [2]", "[4]"}));
  EXPECT_TRUE(refuses([&] { nn::rms_norm(x, table[0], 1); }, {"gain is [2]", "[6]"}));
  EXPECT_TRUE(refuses([&] { nn::swiglu(table.t()); }, {"even"}));
  EXPECT_TRUE(refuses([&] { nn::rotary(x.unsqueeze(0), table, table); }, {"tables are [3, 2]"}));
  EXPECT_TRUE(refuses([&] { nn::rotary_heads(x, table, table, 2); }, {"2 keys"}));
  for (const int stray : {4, -1}) {
    EXPECT_TRUE(refuses([&] { nn::linear_cross_entropy(x, {head}, torch::full({2, 3}, stray)); },
                        {"target is " + std::to_string(stray), "4 classes"}));
  }
  EXPECT_TRUE(refuses([&] { nn::linear_cross_entropy(x, {head}, table); }, {"one int64"}));
  EXPECT_TRUE(refuses([&] { torch::autograd::grad({nn::swiglu(x).sum()}, {x}, {}, true, true); },
                      {"[swiglu]", "second derivative"}));
  const auto gain = torch::ones({6});
  EXPECT_TRUE(
      refuses([&] { nn::add_norm_linear(x, head, gain, 1, {{head}}); }, {"branch is [4, 6]"}));
  for (const auto& branch : {x, Tensor()}) {
    const auto results = nn::add_norm_linear(x * 1, branch, gain, 1, {{head}});
    results[0].mul_(2);
    EXPECT_TRUE(refuses<c10::Error>([&] { results[1].sum().backward(); }, {"inplace"}));
  }
  const auto input = x * 1;
  const auto loss = nn::swiglu(input).sum();
  input.mul_(2);
  EXPECT_TRUE(refuses<c10::Error>([&] { loss.backward(); }, {"inplace"}));
}

}  // namespace
}  // namespace tandem::test
