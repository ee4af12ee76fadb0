// Linear layers in FP8 without an engine, against a plain model of their rounding.
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <limits>

#include "nn/fp8_products.h"
#include "nn/scaled_product.h"
#include "runtime/nn/fp8.h"
#include "runtime/nn/fused.h"
#include "support/libtorch_calls.h"
#include "tandem/fp8.h"
#include "tandem/lora.h"

namespace tandem::test {
namespace {

using torch::autograd::AutogradContext;

/// The product of an input and a matrix, with each operand of each direction rounded to FP8.
struct RoundedProduct : torch::autograd::Function<RoundedProduct> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& matrix) {
    context->save_for_backward({x, matrix});
    return rounded_to_fp8(x).matmul(rounded_to_fp8(matrix).t());
  }
  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const auto saved = context->get_saved_variables();
    const auto dy = rounded_to_fp8(gradients[0]);
    return {dy.matmul(rounded_to_fp8(saved[1])),
            dy.flatten(0, -2).t().mm(rounded_to_fp8(saved[0]).flatten(0, -2))};
  }
};

Tensor rounded_linear(const Tensor& x, const Tensors& weights) {
  return RoundedProduct::apply(x, torch::cat(weights));
}

Tensor exact_linear(const Tensor& x, const Tensor& weight) {
  return torch::linear(x.to(torch::kDouble), weight.to(torch::kDouble));
}

nn::Affine in_fp8(const Tensor& weight, const Tensor& bias = {}) {
  return {.weight = weight, .bias = bias, .fp8 = true};
}

// Each rounding to bf16 errs by at most this. FP8's errors are ten times as large.
constexpr double kBf16Rounding = 0x1p-8;

class Fp8Layer : public Fp8Test {
 protected:
  /// With all inputs trained, and with each alone. `evaluate` gives `dy` an amax of 3, by which
  /// some of its values round.
  static void expect_same(const Shapes& shapes, const Function& fused, const Function& model,
                          int roundings = 1) {
    Tensors inputs;
    for (const auto& shape : shapes) inputs.push_back(random_bf16(shape));
    for (std::size_t alone = 0; alone <= inputs.size(); ++alone) {
      const unsigned trained = alone < inputs.size() ? 1U << alone : ~0U;
      const auto actual = evaluate(fused, inputs, torch::kBFloat16, trained);
      const auto expected = evaluate(model, inputs, torch::kBFloat16, trained);
      for (std::size_t i = 0; i < actual.size(); ++i) {
        ASSERT_EQ(actual[i].defined(), expected[i].defined()) << i;
        if (!actual[i].defined()) continue;
        ASSERT_EQ(actual[i].sizes(), expected[i].sizes()) << i;
        EXPECT_LE(relative_error(actual[i], expected[i]), roundings * kBf16Rounding)
            << i << " with " << trained;
      }
    }
  }

  /// The result, and the gradients of `x` and `weight`.
  static Tensors three_products(const Tensor& x, const Tensor& weight, const Tensor& dy,
                                bool fp8 = true) {
    const Tensors leaves = {x.detach().requires_grad_(), weight.detach().requires_grad_()};
    const auto y = nn::linear(leaves[0], {.weight = leaves[1], .fp8 = fp8});
    y.backward(dy);
    return {y, leaves[0].grad(), leaves[1].grad()};
  }
};

TEST_F(Fp8Layer, EachProductRoundsBothOperandsByTheirOwnPresentAmax) {
  for (const double size : {1e-12, 1.0, 1e9}) {
    // Values over many binades, so that some become subnormal and some 0.
    const auto x = random_bf16({37, 48}) * (random_bf16({37, 48}) * 4).exp() * size;
    const auto weight = random_bf16({32, 48}) * 0.01;
    const auto dy = random_bf16({37, 32}) / size;
    const auto x8 = rounded_to_fp8(x), w8 = rounded_to_fp8(weight), dy8 = rounded_to_fp8(dy);
    const Tensors expected = {x8.mm(w8.t()), dy8.mm(w8), dy8.t().mm(x8)};
    const auto actual = three_products(x, weight, dy);
    const auto unrounded = three_products(x, weight, dy, false);
    for (const int i : {0, 1, 2}) {
      EXPECT_LE(relative_error(actual[i], expected[i]), kBf16Rounding) << i << " at " << size;
      EXPECT_GT(relative_error(unrounded[i], expected[i]), 4 * kBf16Rounding) << i;
    }
  }
}

TEST_F(Fp8Layer, TakesAnyNumberOfTokensAndAnyStrides) {
  for (const auto& shape : Shapes{{1, 32}, {16, 32}, {3, 11, 32}, {130, 32}}) {
    expect_same(
        {shape, {48, 32}, {48}}, [](auto& in) { return nn::linear(in[0], in_fp8(in[1], in[2])); },
        [](auto& in) { return rounded_linear(in[0], {in[1]}) + in[2]; });
  }
  const auto odd = [](const Tensors& in) {
    return Tensors{in[0].transpose(0, 2), in[1].slice(1, 1, 17).t(), in[2].slice(0, 1, 33, 2)};
  };
  expect_same(
      {{32, 5, 3}, {32, 19}, {35}},
      [&](auto& in) { return nn::linear(odd(in)[0], in_fp8(odd(in)[1], odd(in)[2])); },
      [&](auto& in) { return rounded_linear(odd(in)[0], {odd(in)[1]}) + odd(in)[2]; });
  const auto vector = random_bf16({32}), weight = random_bf16({16, 32});
  EXPECT_TRUE(
      nn::linear(vector, in_fp8(weight)).equal(nn::linear(vector.unsqueeze(0), in_fp8(weight))[0]));
}

TEST_F(Fp8Layer, NoTokensGiveAWeightGradientOfZeros) {
  const auto results =
      three_products(random_bf16({0, 32}), random_bf16({16, 32}), random_bf16({0, 16}));
  EXPECT_THAT(results[0].sizes(), testing::ElementsAre(0, 16));
  EXPECT_THAT(results[1].sizes(), testing::ElementsAre(0, 32));
  EXPECT_TRUE(results[2].equal(torch::zeros({16, 32}, results[2].options())));
}

TEST_F(Fp8Layer, JoinedLayersShareAScaleAndAProduct) {
  const auto layers = [](const Tensors& in) {
    const auto rows = in[1].split_with_sizes({16, 32});
    return std::vector{in_fp8(rows[0], in[3]), in_fp8(rows[1]), in_fp8(in[2] * 5, in[3])};
  };
  expect_same(
      {{2, 9, 32}, {48, 32}, {16, 32}, {16}},
      [&](auto& in) { return nn::joined_linear(in[0], layers(in)); },
      [](auto& in) {
        return rounded_linear(in[0], {in[1], in[2] * 5}) +
               torch::cat({in[3], torch::zeros({32}, in[3].options()), in[3]});
      },
      2);
  const Tensors in = {random_bf16({9, 32}), random_bf16({48, 32}), random_bf16({16, 32}),
                      random_bf16({16})};
  EXPECT_EQ(libtorch_calls([&] { nn::joined_linear(in[0], layers(in)); })["aten::_scaled_mm"], 1);
}

// Each part of the gradient holds the amax of the whole, which is the one that counts.
TEST_F(Fp8Layer, LayersInFp8AndBf16MayBeJoined) {
  expect_same(
      {{21, 32}, {16, 32}, {5, 32}, {32, 32}, {32}},
      [](auto& in) {
        return nn::joined_linear(in[0], {in_fp8(in[1]), {in[2]}, in_fp8(in[3], in[4])});
      },
      [](auto& in) {
        return torch::cat({rounded_linear(in[0], {in[1]}), exact_linear(in[0], in[2]),
                           rounded_linear(in[0], {in[3]}) + in[4]},
                          -1);
      },
      2);
}

TEST_F(Fp8Layer, AnAdapterStaysInBf16) {
  expect_same(
      {{21, 32}, {48, 32}, {3, 32}, {48, 3}},
      [](auto& in) { return nn::linear(in[0], {in[1], {}, in[2], in[3], 0.5, true}); },
      [](auto& in) {
        return rounded_linear(in[0], {in[1]}) +
               exact_linear(exact_linear(in[0], in[2]), in[3]) * 0.5;
      },
      2);
}

TEST_F(Fp8Layer, ANormOrAGateMayComeFirst) {
  expect_same(
      {{3, 7, 48}, {48}, {16, 48}, {32, 48}},
      [](auto& in) { return nn::norm_linear(in[0], in[1], 0.1, {in_fp8(in[2]), in_fp8(in[3])}); },
      [](auto& in) { return rounded_linear(nn::rms_norm(in[0], in[1], 0.1), {in[2], in[3]}); });
  expect_same(
      {{21, 48}, {21, 48}, {48}, {48, 48}},
      [](auto& in) {
        const auto [stream, y] = nn::add_norm_linear(in[0], in[1], in[2], 0.1, {in_fp8(in[3])}, 1);
        return torch::cat({stream, y}, -1);
      },
      [](auto& in) {
        const auto stream = in[0] + in[1];
        return torch::cat({stream, rounded_linear(nn::rms_norm(stream, in[2], 0.1, 1), {in[3]})},
                          -1);
      },
      2);
  expect_same(
      {{21, 64}, {16, 32}}, [](auto& in) { return nn::swiglu_linear(in[0], in_fp8(in[1])); },
      [](auto& in) { return rounded_linear(nn::swiglu(in[0]), {in[1]}); });
  expect_same(
      {{21, 64}, {16, 32}}, [](auto& in) { return nn::geglu_linear(in[0], in_fp8(in[1])); },
      [](auto& in) { return rounded_linear(nn::geglu(in[0]), {in[1]}); });
}

TEST_F(Fp8Layer, ForwardIsTheSameWithoutGradientsAndBackwardMayRunTwice) {
  const auto x = random_bf16({9, 32}).requires_grad_();
  const auto weight = random_bf16({16, 16}).requires_grad_();
  const auto forward = [&] { return nn::swiglu_linear(x, in_fp8(weight)); };
  const auto y = forward();
  {
    const torch::NoGradGuard no_grad;
    EXPECT_TRUE(forward().equal(y));
  }
  {
    const c10::InferenceMode inference;
    EXPECT_TRUE(forward().equal(y));
  }
  const auto backward = [&] { return torch::autograd::grad({y.sum()}, {x, weight}, {}, true); };
  EXPECT_TRUE(identical(backward(), backward()));
}

TEST_F(Fp8Layer, AnOperandOfZerosGivesWhatItDoesInBf16) {
  for (const int zeroed : {0, 1, 2}) {
    Tensors in = {random_bf16({21, 32}), random_bf16({16, 32}), random_bf16({21, 16})};
    in[zeroed].zero_();
    const auto actual = three_products(in[0], in[1], in[2]);
    const auto expected = three_products(in[0], in[1], in[2], false);
    for (const int i : {0, 1, 2})
      EXPECT_LE(relative_error(actual[i], expected[i]), 0.1) << i << " with " << zeroed;
  }
}

TEST_F(Fp8Layer, AProductIsFiniteExactlyIfItIsInBf16) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  for (const double value : {kInfinity, -kInfinity, std::nan("")}) {
    for (const int spoiled : {0, 1, 2}) {
      for (const double others : {1, 0}) {
        Tensors in = {random_bf16({21, 32}), random_bf16({16, 32}), random_bf16({21, 16})};
        for (const auto& each : in) each.mul_(others);
        in[spoiled][15][7].fill_(value);
        const auto actual = three_products(in[0], in[1], in[2]);
        const auto expected = three_products(in[0], in[1], in[2], false);
        for (const int i : {0, 1, 2}) {
          EXPECT_TRUE(actual[i].isfinite().all().equal(expected[i].isfinite().all()))
              << i << " with " << value << " in " << spoiled;
        }
      }
    }
  }
}

TEST_F(Fp8Layer, RefusesWhatCannotRunInFp8) {
  const auto x = random_bf16({4, 32});
  const auto weight = random_bf16({16, 32});
  const auto wide = x.to(torch::kFloat);
  EXPECT_TRUE(refuses([&] { nn::linear(wide, in_fp8(weight.to(torch::kFloat))); },
                      {"[linear]", "Float", "bf16"}));
  EXPECT_TRUE(refuses([&] { nn::joined_linear(x, {in_fp8(random_bf16({24, 32}))}); },
                      {"[joined_linear]", "[24, 32]", "multiples of 16"}));
  EXPECT_TRUE(refuses([&] { nn::swiglu_linear(x.slice(1, 0, 16), in_fp8(random_bf16({16, 8}))); },
                      {"[swiglu_linear]", "[16, 8]", "multiples of 16"}));
  EXPECT_TRUE(refuses([&] { nn::linear(wide, in_fp8(weight)); }, {"FP8", "Float", "bf16"}));
  const auto type = x.device().type();
  at::autocast::set_autocast_enabled(type, true);
  const auto restore =
      c10::make_scope_exit([&] { at::autocast::set_autocast_enabled(type, false); });
  EXPECT_TRUE(refuses([&] { nn::swiglu_linear(x, in_fp8(random_bf16({16, 16}))); },
                      {"FP8", "autocast", "forbid_fp8"}));
}

// The CPU's `_scaled_mm` would take all of these.
TEST_F(Fp8Layer, OperandsThatCublasRefusesAreRefusedOnEveryDevice) {
  const auto one = on_device(torch::ones({}));
  const auto bytes = [](at::IntArrayRef shape) {
    return on_device(torch::zeros(shape).to(torch::kFloat8_e4m3fn));
  };
  const auto refused = [&](const Tensor& a, const Tensor& b, const char* word,
                           const Tensor& bias = {}) {
    const auto to = on_device(torch::empty({a.size(0), b.size(0)}));
    return refuses([&] { detail::scaled_product(to, {a, one}, {b, one}, {bias}); }, {word});
  };
  EXPECT_TRUE(refused(bytes({3, 24}), bytes({16, 24}), "width"));
  EXPECT_TRUE(refused(bytes({3, 16}), bytes({8, 16}), "n a multiple of 16"));
  EXPECT_TRUE(refused(bytes({3, 16}), bytes({16, 16}).t(), "contiguous"));
  EXPECT_TRUE(refused(bytes({56}).slice(0, 8).view({3, 16}), bytes({16, 16}), "address"));
  EXPECT_TRUE(refused(bytes({3, 16}), bytes({16, 16}), "without a bias", random_bf16({16})));
}

TEST(Fp8Marks, ModulesAllowFp8AndTheirClonesKeepWhatWasSaid) {
  const auto clone_of = []<typename Holder>(const Holder& module) {
    return Holder(std::dynamic_pointer_cast<typename Holder::ContainedType>(module->clone()));
  };
  nn::Linear layer(16, 32);
  EXPECT_TRUE(allows_fp8(layer->weight));
  EXPECT_TRUE(allows_fp8(clone_of(layer)->weight));
  nn::add_lora(*layer, {.rank = 2, .targets = {"*"}});
  EXPECT_TRUE(allows_fp8(clone_of(layer)->weight));

  nn::SwiGLU module(16, 32);
  for (const auto& each : {module, clone_of(module)}) {
    EXPECT_TRUE(detail::are_allowed_together(each->gate_proj->weight, each->up_proj->weight));
    EXPECT_TRUE(allows_fp8(each->down_proj->weight));
  }
  forbid_fp8(*module->up_proj);
  EXPECT_TRUE(allows_fp8(clone_of(module)->gate_proj->weight));
  EXPECT_FALSE(allows_fp8(clone_of(module)->up_proj->weight));
}

}  // namespace
}  // namespace tandem::test
