#include <ATen/ATen.h>
#include <torch/optim/adamw.h>

#include <array>
#include <utility>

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
  const auto advance = 1 - skip;
  for (const auto& group : param_groups_) {
    const auto& options = detail::options_of<torch::optim::AdamWOptions>("AdamW", group);
    const int count = options.amsgrad() ? 3 : 2;
    std::vector<at::Tensor> slices;
    std::vector<at::Tensor> gradients;
    std::vector<at::Tensor> steps;
    std::array<std::vector<at::Tensor>, 3> moments;
    for (const auto& slice : group.params()) {
      if (!slice.grad().defined() || slice.numel() == 0) continue;
      const auto& state = state_of(slice, count);
      slices.push_back(slice);
      gradients.push_back(slice.grad());
      steps.push_back(state.back());
      for (int i = 0; i < count; ++i) moments[i].push_back(state[i]);
    }
    if (slices.empty()) continue;
    at::_foreach_add_(steps, advance);  // the kernel leaves the count to us
    const auto [beta1, beta2] = options.betas();
    at::_fused_adamw_(slices, gradients, moments[0], moments[1], moments[2], steps, options.lr(),
                      beta1, beta2, options.weight_decay(), options.eps(), options.amsgrad(), false,
                      divisor, skip);
  }
}

}  // namespace tandem
