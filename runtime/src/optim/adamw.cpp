#include "optim/adamw.h"

#include <utility>

#include "kernels/table.h"
#include "optim/named_state.h"
#include "optim/options.h"
#include "optim/pieces.h"
#include "optim/stock.h"

namespace tandem {

std::unique_ptr<torch::optim::AdamWOptions> detail::adamw_options(const AdamWOptions& options,
                                                                  const char* optimizer) {
  check_option(optimizer, "lr", options.lr);
  check_option(optimizer, "beta1", options.beta1, 1);
  check_option(optimizer, "beta2", options.beta2, 1);
  check_option(optimizer, "eps", options.eps);
  check_option(optimizer, "weight_decay", options.weight_decay);
  auto converted = std::make_unique<torch::optim::AdamWOptions>(options.lr);
  converted->betas({options.beta1, options.beta2})
      .eps(options.eps)
      .weight_decay(options.weight_decay);
  return converted;
}

void detail::update_with_adamw(Optimizer& optimizer, const torch::optim::OptimizerParamGroup& group,
                               const at::Tensor& divisor, const at::Tensor& skip) {
  const auto& options =
      options_of<torch::optim::AdamWOptions>(optimizer.schema().algorithm.c_str(), group, "AdamW");
  const auto operands = fused_operands(optimizer, group, divisor, skip);
  if (operands.weights.empty()) return;
  const auto [beta1, beta2] = options.betas();
  kernels::table_for(operands.weights[0])
      .adamw(operands, {options.lr(), beta1, beta2, options.eps(), options.weight_decay()});
}

AdamW::AdamW(std::vector<at::Tensor> slices, const AdamWOptions& options)
    : AdamW(std::vector{torch::optim::OptimizerParamGroup(std::move(slices))}, options) {}

AdamW::AdamW(const std::vector<torch::optim::OptimizerParamGroup>& groups,
             const AdamWOptions& defaults)
    : Optimizer(detail::adam_schema("AdamW"), groups, detail::adamw_options(defaults)) {
  detail::reserve_host_state(*this);
}

void AdamW::add_group(std::vector<at::Tensor> slices, const AdamWOptions& options) {
  param_groups_.emplace_back(std::move(slices), detail::adamw_options(options));
  detail::reserve_host_state(*this);
}

bool AdamW::needs_state(const std::string& name,
                        const torch::optim::OptimizerOptions& options) const {
  return detail::stock_needs_state(name, options);
}

void AdamW::update(const at::Tensor& divisor, const at::Tensor& skip) {
  for (const auto& group : param_groups_) detail::update_with_adamw(*this, group, divisor, skip);
}

}  // namespace tandem
