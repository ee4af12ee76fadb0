#include <torch/optim/adamw.h>

#include <utility>

#include "kernels/table.h"
#include "optim/named_state.h"
#include "optim/options.h"
#include "optim/pieces.h"
#include "optim/stock.h"
#include "tandem/optim.h"

namespace tandem {
namespace {

std::unique_ptr<torch::optim::AdamWOptions> adamw_options(const AdamWOptions& options) {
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
    : AdamW(std::vector{torch::optim::OptimizerParamGroup(std::move(slices))}, options) {}

AdamW::AdamW(const std::vector<torch::optim::OptimizerParamGroup>& groups,
             const AdamWOptions& defaults)
    : Optimizer(detail::adam_schema("AdamW"), groups, adamw_options(defaults)) {
  detail::reserve_host_state(*this);
}

void AdamW::add_group(std::vector<at::Tensor> slices, const AdamWOptions& options) {
  param_groups_.emplace_back(std::move(slices), adamw_options(options));
  detail::reserve_host_state(*this);
}

bool AdamW::needs_state(const std::string& name,
                        const torch::optim::OptimizerOptions& options) const {
  return detail::stock_needs_state(name, options);
}

void AdamW::update(const at::Tensor& divisor, const at::Tensor& skip) {
  for (const auto& group : param_groups_) {
    const auto& options = detail::options_of<torch::optim::AdamWOptions>("AdamW", group);
    const auto operands = detail::fused_operands(*this, group, divisor, skip);
    if (operands.weights.empty()) continue;
    const auto [beta1, beta2] = options.betas();
    detail::kernels::table_for(operands.weights[0])
        .adamw(operands, {options.lr(), beta1, beta2, options.eps(), options.weight_decay()});
  }
}

}  // namespace tandem
