// That the twins would notice a fault.
#include <gtest/gtest-spi.h>

#include "support/twins.h"
#include "tandem/collectives.h"

namespace tandem::test {
namespace {

/// Whether a twin test that runs `action` would fail, on some rank, with these words.
bool fails_with(const std::string& words, const std::function<void()>& action) {
  testing::TestPartResultArray results;
  {
    const testing::ScopedFakeTestPartResultReporter reporter(&results);
    action();
  }
  const auto count = torch::zeros({1});
  for (int i = 0; i < results.size(); ++i) {
    if (std::string(results.GetTestPartResult(i).message()).find(words) != std::string::npos)
      count.add_(1);
  }
  all_reduce(world(), count);
  return count.item<float>() > 0;
}

// On the last rank alone, and only in the second step.
void train_with_wrong_gradient(double factor, bool compare_gradients) {
  Twins twins(with_head);
  twins.train(through_head, 1);
  (*twins.sharded)["head"].register_hook(
      [=](const Tensor& gradient) { return is_last_rank() ? gradient * factor : gradient; });
  twins.accumulate(through_head);
  twins.step(compare_gradients);
}

TEST(Reference, CatchesAGradientThatIsOffByOneRoundingOfTf32) {
  const auto* words = "the gradient of head";
  EXPECT_TRUE(fails_with(words, [] { train_with_wrong_gradient(1 + 0x1p-11, true); }));
  EXPECT_FALSE(fails_with("", [] { train_with_wrong_gradient(1 + 0x1p-22, true); }));
}

TEST(Reference, CatchesAWrongGradientThroughItsUpdate) {
  EXPECT_TRUE(fails_with("the weights of head", [] { train_with_wrong_gradient(1.05, false); }));
}

TEST(Reference, CatchesAWrongUpdateOfRightGradients) {
  EXPECT_TRUE(fails_with("the weights of layer0", [] {
    Twins twins;
    twins.train(straight_through, 1);
    twins.optimizer->param_groups()[0].options().set_lr(0.0101);
    twins.train(straight_through, 1);
  }));
}

// Each update here differs by under 1e-6 of the weights, as if it had been rounded otherwise.
TEST(Reference, CarriesNoDifferenceIntoTheNextStep) {
  Twins twins;
  twins.optimizer->param_groups()[0].options().set_lr(0.01 * (1 + 2e-5));
  twins.train(straight_through, 24);
  for (const auto& [name, shape, begin, end, slice] : twins.engine.named_parameters())
    EXPECT_TRUE((*twins.plain)[name].flatten().slice(0, begin, end).equal(slice)) << name;
}

}  // namespace
}  // namespace tandem::test
