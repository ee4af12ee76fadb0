#include <torch/utils.h>

#include <memory>
#include <vector>

#include "device/memory_meter.h"
#include "support/twins.h"
#include "tandem/collectives.h"
#include "tandem/experts.h"
#include "tandem/optim.h"

namespace tandem::test {
namespace {

constexpr std::int64_t kRoutedWidth = 16;
constexpr std::int64_t kRoutedTokens = 192;
constexpr int kRoutedBlocks = 12;

/// It has one expert for each rank. A token goes to that whose channel is the largest.
struct SteeredBlock : torch::nn::Module {
  explicit SteeredBlock(int& counter)
      : calls(&counter),
        experts(register_module(
            "mlp", nn::Experts(kRoutedWidth, 96, world().size(), nn::ExpertOptions{.top_k = 1}))) {
    const torch::NoGradGuard no_grad;
    experts->weights().router.copy_(torch::eye(world().size(), kRoutedWidth));
  }
  at::Tensor forward(const at::Tensor& x) {
    ++*calls;
    return x + (0.001 * std::get<0>(experts(x)));
  }

  int* calls;
  nn::Experts experts;
};

struct SteeredStep {
  /// Of the rank that has most.
  std::int64_t peak = 0;
  int recomputed = 0;
};

/// The third step, in which `to_first` of each rank's tokens go to rank 0 whatever their turn.
SteeredStep steered_step(std::int64_t budget, std::int64_t to_first) {
  detail::MemoryMeter meter(device(world()));
  const auto held = meter.live();
  Engine engine(world(),
                {.memory_budget = budget > 0 ? held + budget : 0, .expert_size = world().size()});
  int calls = 0;
  torch::nn::Module model;
  std::vector<Sharded<SteeredBlock>> blocks;
  blocks.reserve(kRoutedBlocks);
  for (int i = 0; i < kRoutedBlocks; ++i) {
    blocks.emplace_back(model.register_module(std::to_string(i),
                                              engine.shard(std::make_shared<SteeredBlock>(calls))));
  }
  engine.attach(model);
  SGD optimizer(engine.parameters(), {.lr = 0});
  for (int step = 0; step < 3; ++step) {
    const auto turns = torch::arange(kRoutedTokens).remainder(world().size());
    if (step == 2) turns.slice(0, 0, to_first).zero_();
    auto x = torch::one_hot(turns, kRoutedWidth).to(engine.device(), torch::kFloat);
    calls = 0;
    for (auto& block : blocks) x = block(x);
    engine.backward(x.sum());
    engine.step(optimizer);
  }
  const auto peak = torch::tensor({meter.take_peak() - held});
  all_reduce(world(), peak, ReduceOp::kMax);
  return {peak.item<std::int64_t>(), calls - kRoutedBlocks};
}

TEST(ExpertBudget, HoldsWhenRoutingBringsARankMoreTokensThanInTheFirstStep) {
  if (world().size() == 1) GTEST_SKIP() << "one rank gets all tokens anyway";
  steered_step(0, 0);  // libraries take what they keep
  const auto budget = steered_step(0, 0).peak * 5 / 4;
  ASSERT_GT(steered_step(0, kRoutedTokens).peak, budget);

  const auto skewed = steered_step(budget, kRoutedTokens);
  EXPECT_LE(skewed.peak, budget);
  EXPECT_GT(skewed.recomputed, 0);
  // A little more fits into what the budget has left.
  EXPECT_EQ(steered_step(budget, 3).recomputed, 0);
  EXPECT_EQ(steered_step(100 * budget, kRoutedTokens).recomputed, 0);
}

}  // namespace
}  // namespace tandem::test
