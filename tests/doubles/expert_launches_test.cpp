// What the experts launch on the emulated GPU, which is an sm_90.
#include "doubles/emulator/emulator.h"
#include "kernels/table.h"
#include "nn/grouped_products.h"
#include "support/libtorch_calls.h"
#include "support/twins.h"
#include "tandem/collectives.h"
#include "tandem/experts.h"

namespace tandem::test {
namespace {

using LaunchCounts = std::map<std::string, int>;

LaunchCounts launches_of_experts(std::int64_t count, bool trains_experts) {
  const auto options = torch::dtype(torch::kBFloat16).device(device(world()));
  const auto random = [&](at::IntArrayRef sizes, bool trains = true) {
    return torch::randn(sizes, options).requires_grad_(trains);
  };
  const auto x = random({9, 16}), dy = random({9, 16}, false);
  const nn::ExpertWeights weights{random({count, 16}), random({count, 16, 16}, trains_experts),
                                  random({count, 16, 8}, trains_experts)};
  detail::kernels::expert_table_for(x);
  emulator::tallies().clear();
  auto counts = libtorch_calls([&] { nn::experts(x, weights).output.backward(dy); });
  for (const auto& [symbol, tally] : emulator::tallies())
    counts[symbol] = static_cast<int>(tally.launches);
  return counts;
}

// Reading the counts of tokens would show as a conversion, and as a product for each expert.
TEST(ExpertLaunches, TheHostNeverWaitsAndTheyDoNotGrowWithTheExperts) {
  const LaunchCounts expected = {{"aten::_grouped_mm", 6},
                                 {"aten::mm", 3},
                                 {"tandem_combine_Bf16", 2},
                                 {"tandem_count_choices_Fp32", 1},
                                 {"tandem_dispatch_Bf16", 3},
                                 {"tandem_expert_gate_Bf16", 1},
                                 {"tandem_expert_gate_backward_Bf16", 1},
                                 {"tandem_place_choices_Fp32", 1},
                                 {"tandem_route_Bf16", 1},
                                 {"tandem_route_backward_Bf16", 1},
                                 {"tandem_scan_choices_Fp32", 1},
                                 {"tandem_store_expert_gradient_Bf16", 2}};
  for (const std::int64_t count : {4, 40}) EXPECT_EQ(launches_of_experts(count, true), expected);
}

TEST(ExpertLaunches, FrozenExpertsTakeNoProductsForTheirGradients) {
  auto counts = launches_of_experts(4, false);
  EXPECT_EQ(counts["aten::_grouped_mm"], 4);
  EXPECT_EQ(counts["tandem_dispatch_Bf16"], 2);
  EXPECT_EQ(counts["tandem_store_expert_gradient_Bf16"], 0);
}

TEST(ExpertLaunches, WhatGroupedProductsCannotTakeGetsAProductForEachExpert) {
  EXPECT_FALSE(launches_of_experts(1024, true).contains("aten::_grouped_mm"));
  const auto weights =
      torch::zeros({2, 16, 8}, torch::dtype(torch::kBFloat16).device(device(world())));
  EXPECT_TRUE(detail::has_grouped_kernel(weights, (1 << 27) - 1));
  EXPECT_FALSE(detail::has_grouped_kernel(weights, 1 << 27));
  EXPECT_FALSE(detail::has_grouped_kernel(weights.to(torch::kHalf), 1));
}

TEST(ExpertLaunches, DenseLayersGetNoKernelOfTheirs) {
  namespace kernels = detail::kernels;
  const auto x = torch::ones({}, device(world()));
  EXPECT_EQ(kernels::table_for(x).route, kernels::libtorch_table().route);
  EXPECT_EQ(kernels::expert_table_for(x).route, kernels::cuda_table().route);
}

}  // namespace
}  // namespace tandem::test
