// These fail when a new libtorch changes the internals that binding leans on.
#include "engine/binding.h"

#include <torch/csrc/autograd/variable.h>
#include <torch/types.h>

#include "support/errors.h"

namespace tandem::test {
namespace {

using torch::Tensor;

class Binding : public testing::Test {
 protected:
  Binding() {
    binding.adopt({.tensor = weight, .shape = weight.sizes().vec(), .slot = {.byte_start = 8}});
    binding.set_unbound_error("our own words");
    binding.bind(torch::arange(6.0F));
  }
  /// Its gradient for `x` is the transposed weight's first column, which autograd saves as a view.
  Tensor loss() const { return x.mm(weight.t())[0][0]; }

  Tensor weight = torch::zeros({2, 2}).requires_grad_();
  Tensor x = torch::ones({1, 2}).requires_grad_();
  detail::Binding binding{torch::kCPU, 24};
};

TEST_F(Binding, SavedViewsFollowToAnotherBuffer) {
  const auto value = loss();
  EXPECT_EQ(value.item<float>(), 2 + 3);
  binding.unbind();
  binding.bind(torch::arange(6.0F) * 10);
  value.backward();
  EXPECT_TRUE(x.grad().equal(torch::tensor({{20.0F, 30.0F}})));
}

TEST_F(Binding, AnyUseOfAnUnboundParameterThrowsOurMessage) {
  binding.unbind();
  const std::function<void()> uses[] = {[&] { loss(); },
                                        [&] { (void)(weight + 1); },
                                        [&] { weight.data().zero_(); },
                                        [&] { weight[0][0].item<float>(); },
                                        [&] { weight.clone(); },
                                        [&] { weight.data_ptr(); }};
  for (const auto& use : uses) EXPECT_TRUE(refuses<c10::Error>(use, {"our own words"}));
  EXPECT_EQ(weight.sizes(), at::IntArrayRef({2, 2}));
}

TEST_F(Binding, AutogradRefusesAbsentAndOutdatedWeights) {
  const auto absent = loss();
  const auto outdated = loss();
  binding.unbind();
  EXPECT_TRUE(
      refuses<c10::Error>([&] { absent.backward(); }, {"modified by an inplace operation"}));
  binding.invalidate_graphs();
  binding.bind(torch::arange(6.0F));
  EXPECT_TRUE(
      refuses<c10::Error>([&] { outdated.backward(); }, {"modified by an inplace operation"}));
}

TEST_F(Binding, EachCallGetsItsOwnAccumulator) {
  const auto first = torch::autograd::impl::grad_accumulator(weight);
  EXPECT_EQ(first, torch::autograd::impl::grad_accumulator(weight));
  binding.reset_accumulators();
  EXPECT_NE(first, torch::autograd::impl::grad_accumulator(weight));
}

TEST_F(Binding, NoticesWritesAndMoves) {
  const torch::NoGradGuard no_grad;
  const std::function<void()> changes[] = {[&] { weight[0].zero_(); },
                                           [&] { weight.set_data(torch::ones({2, 2})); },
                                           [&] { weight.set_data(weight.t()); }};
  for (const auto& change : changes) {
    EXPECT_EQ(binding.first_modified(), std::nullopt);
    change();
    EXPECT_EQ(binding.first_modified(), 0);
    binding.restore();
  }
}

}  // namespace
}  // namespace tandem::test
