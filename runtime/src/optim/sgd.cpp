#include <torch/optim/sgd.h>

#include <utility>

#include "kernels/table.h"
#include "optim/named_state.h"
#include "optim/options.h"
#include "optim/pieces.h"
#include "optim/stock.h"
#include "tandem/optim.h"

namespace tandem {
namespace {

std::unique_ptr<torch::optim::SGDOptions> sgd_options(const SGDOptions& options) {
  detail::check_option("SGD", "lr", options.lr);
  detail::check_option("SGD", "momentum", options.momentum);
  detail::check_option("SGD", "weight_decay", options.weight_decay);
  if (options.nesterov && options.momentum == 0)
    throw Error("[SGD] nesterov needs a momentum above 0");
  auto converted = std::make_unique<torch::optim::SGDOptions>(options.lr);
  converted->momentum(options.momentum)
      .weight_decay(options.weight_decay)
      .nesterov(options.nesterov);
  return converted;
}

}  // namespace

SGD::SGD(std::vector<at::Tensor> slices, const SGDOptions& options)
    : SGD(std::vector{torch::optim::OptimizerParamGroup(std::move(slices))}, options) {}

SGD::SGD(const std::vector<torch::optim::OptimizerParamGroup>& groups, const SGDOptions& defaults)
    : Optimizer(detail::sgd_schema(), groups, sgd_options(defaults)) {
  detail::reserve_host_state(*this);
}

void SGD::add_group(std::vector<at::Tensor> slices, const SGDOptions& options) {
  param_groups_.emplace_back(std::move(slices), sgd_options(options));
  detail::reserve_host_state(*this);
}

bool SGD::needs_state(const std::string& name,
                      const torch::optim::OptimizerOptions& options) const {
  return detail::stock_needs_state(name, options);
}

void SGD::update(const at::Tensor& divisor, const at::Tensor& skip) {
  for (const auto& group : param_groups_) {
    const auto& options = detail::options_of<torch::optim::SGDOptions>("SGD", group);
    // Without dampening a first step is like any other from a momentum of zero, so the host need
    // not know whether earlier steps were skipped.
    if (options.dampening() != 0) throw Error("[SGD] for dampening, use torch::optim::SGD");
    const auto operands = detail::fused_operands(*this, group, divisor, skip);
    if (operands.weights.empty()) continue;
    detail::kernels::table_for(operands.weights[0])
        .sgd(operands,
             {options.lr(), options.momentum(), options.weight_decay(), options.nesterov()});
  }
}

}  // namespace tandem
