// The amax that travels with a gradient must never be that of other values.
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "runtime/nn/fp8.h"
#include "tandem/nn.h"

namespace tandem::test {
namespace {

using GradientAmax = Fp8Test;
using Between = std::function<Tensor(const Tensor&)>;

// Writes through `data()` give no new version.
struct EnlargesItsGradient : torch::autograd::Function<EnlargesItsGradient> {
  static Tensor forward(torch::autograd::AutogradContext* /*context*/, const Tensor& x) {
    return x.clone();
  }
  static Tensors backward(torch::autograd::AutogradContext* /*context*/, const Tensors& gradients) {
    gradients[0].data().mul_(64);
    return gradients;
  }
};

/// The gradients of a layer in FP8, which `rest` leads from to a loss, against those that the same
/// layer makes of a copy of its result's gradient, which has no amax with it.
void expect_the_gradients_of_a_copy(const Between& rest) {
  const auto x = random_bf16({2, 9, 32}).requires_grad_();
  const nn::Affine layer{.weight = random_bf16({96, 32}).requires_grad_(), .fp8 = true};
  const auto gradients = [&](bool copies) {
    const auto y = nn::linear(x, layer);
    return torch::autograd::grad({score(rest(copies ? y * 1 : y))}, {x, layer.weight});
  };
  EXPECT_TRUE(identical(gradients(false), gradients(true)));
}

TEST_F(GradientAmax, FromEachKernelIsThatOfAPassOfItsOwn) {
  const auto gain = random_bf16({96}), other = random_bf16({2, 9, 96});
  const auto table = random_bf16({9, 16}), head_gain = random_bf16({16});
  const nn::Affine next{random_bf16({5, 96})};
  const auto heads = [&](const Tensor& y, const nn::HeadOptions& options) {
    const auto [query, key, value] = nn::rotary_heads(y, table, table.flip(0), 2, options);
    return query + key + value * 9;
  };
  const auto stream_and_result = [&](const Tensor& stream, const Tensor& branch) {
    return torch::cat(nn::add_norm_linear(stream, branch, gain, 0.1, {next}), -1);
  };
  for (const auto& rest : std::vector<Between>{
           [](auto& y) { return nn::swiglu(y); }, [](auto& y) { return nn::geglu(y); },
           [&](auto& y) { return nn::rms_norm(y + other, gain, 0.1); },
           [&](auto& y) { return stream_and_result(other, y); },
           [&](auto& y) { return stream_and_result(y, {}); }, [&](auto& y) { return heads(y, {}); },
           [&](auto& y) { return heads(y, {.query_gain = head_gain, .key_gain = head_gain}); }}) {
    expect_the_gradients_of_a_copy(rest);
  }
}

TEST_F(GradientAmax, IsNotUsedForAGradientThatWasSummedScaledOrEdited) {
  const auto other = random_bf16({2, 9, 96});
  const auto enlarge = [](const Tensor& gradient) { gradient.data().mul_(64); };
  for (const auto& rest : std::vector<Between>{
           // Autograd adds the second gradient to the first in place, whichever of them that is.
           [](auto& y) {
             const auto first = y.square().sum() * 64;
             return nn::swiglu(y) + first;
           },
           [](auto& y) {
             const auto first = nn::swiglu(y);
             return first + y.square().sum() * 64;
           },
           [](auto& y) { return nn::swiglu(y) + nn::geglu(y) * 64; },
           [](auto& y) { return nn::swiglu(y + y); },
           [&](auto& y) { return nn::swiglu(other.add(y, 64)); },
           [](auto& y) { return nn::swiglu(EnlargesItsGradient::apply(y)); },
           [&](auto& y) {
             y.register_hook(enlarge);
             return nn::swiglu(y);
           },
           [&](auto& y) {
             const auto sum = y + other;
             sum.register_hook(enlarge);
             return nn::swiglu(sum);
           }}) {
    expect_the_gradients_of_a_copy(rest);
  }
}

}  // namespace
}  // namespace tandem::test
