#include <torch/optim/adamw.h>

#include <utility>

#include "kernels/table.h"
#include "optim/fused.h"
#include "tandem/optim.h"

namespace tandem {
namespace {

using Group = torch::optim::OptimizerParamGroup;

std::unique_ptr<torch::optim::AdamWOptions> convert(const AdamWOptions& options) {
  detail::check_option("AdamW", "lr", options.lr);
  detail::check_option("AdamW", "beta1", options.beta1, 1);
  detail::check_option("AdamW", "beta2", options.beta2, 1);
  detail::check_option("AdamW", "eps", options.eps);
  detail::check_option("AdamW", "weight_decay", options.weight_decay);
  auto converted = std::make_unique<torch::optim::AdamWOptions>(options.lr);
  converted->betas({options.beta1, options.beta2})
      .eps(options.eps)
      .weight_decay(options.weight_decay);
  return converted;
}

}  // namespace

AdamW::AdamW(std::vector<at::Tensor> slices, const AdamWOptions& options)
    : AdamW(std::vector{Group(std::move(slices))}, options) {}

AdamW::AdamW(const std::vector<Group>& groups, const AdamWOptions& defaults)
    : FusedOptimizer(groups, convert(defaults)) {}

void AdamW::add_group(std::vector<at::Tensor> slices, const AdamWOptions& options) {
  param_groups_.emplace_back(std::move(slices), convert(options));
}

void AdamW::update(const at::Tensor& divisor, const at::Tensor& skip) {
  for (const auto& group : param_groups_) {
    const auto& options = detail::options_of<torch::optim::AdamWOptions>("AdamW", group);
    const int count = options.amsgrad() ? 3 : 2;
    detail::kernels::UpdateOperands operands{.divisor = divisor, .skip = skip};
    for (const auto& slice : group.params()) {
      if (!slice.grad().defined() || slice.numel() == 0) continue;
      const auto& state = state_of(slice, count);
      operands.weights.push_back(slice);
      operands.gradients.push_back(slice.grad());
      operands.steps.push_back(state.back());
      for (int i = 0; i < count; ++i) operands.state[i].push_back(state[i]);
    }
    if (operands.weights.empty()) continue;
    const auto [beta1, beta2] = options.betas();
    detail::kernels::table_for(divisor).adamw(
        operands, {options.lr(), beta1, beta2, options.eps(), options.weight_decay()});
  }
}

}  // namespace tandem
