#pragma once

#include <torch/optim/adam.h>

#include <cmath>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "tandem/optim.h"

namespace tandem::test {

inline OptimizerSchema own_adam_schema() {
  return {.algorithm = "OwnAdam", .state = {"mean", "square"}};
}

/// Adam as a user would write it, under names that Tandem does not know.
class OwnAdam final : public ElementwiseOptimizer {
 public:
  OwnAdam(std::vector<at::Tensor> slices, const torch::optim::AdamOptions& options,
          OptimizerSchema names = own_adam_schema())
      : ElementwiseOptimizer(std::move(names), {std::move(slices)},
                             std::make_unique<torch::optim::AdamOptions>(options)) {}

 private:
  void update_slice(const OptimizerSlice& slice, const torch::optim::OptimizerOptions& options,
                    std::int64_t step) override {
    const auto& adam = dynamic_cast<const torch::optim::AdamOptions&>(options);
    const auto [beta1, beta2] = adam.betas();
    const auto mean = slice.state[0].lerp_(slice.gradient, 1 - beta1) / (1 - std::pow(beta1, step));
    const auto square =
        slice.state[1].lerp_(slice.gradient.square(), 1 - beta2) / (1 - std::pow(beta2, step));
    slice.weights.addcdiv_(mean, square.sqrt() + adam.eps(), -adam.lr());
  }
};

}  // namespace tandem::test
