#include <torch/optim/sgd.h>

#include <utility>

#include "kernels/table.h"
#include "optim/fused.h"
#include "tandem/optim.h"

namespace tandem {
namespace {

using Group = torch::optim::OptimizerParamGroup;

std::unique_ptr<torch::optim::SGDOptions> convert(const SGDOptions& options) {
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
    : SGD(std::vector{Group(std::move(slices))}, options) {}

SGD::SGD(const std::vector<Group>& groups, const SGDOptions& defaults)
    : FusedOptimizer(groups, convert(defaults)) {}

void SGD::add_group(std::vector<at::Tensor> slices, const SGDOptions& options) {
  param_groups_.emplace_back(std::move(slices), convert(options));
}

void SGD::update(const at::Tensor& divisor, const at::Tensor& skip) {
  for (const auto& group : param_groups_) {
    const auto& options = detail::options_of<torch::optim::SGDOptions>("SGD", group);
    // Without dampening a first step is like any other from a momentum of zero, so the host need
    // not know whether earlier steps were skipped.
    if (options.dampening() != 0) throw Error("[SGD] for dampening, use torch::optim::SGD");
    detail::kernels::UpdateOperands operands{.divisor = divisor, .skip = skip};
    for (const auto& slice : group.params()) {
      if (!slice.grad().defined() || slice.numel() == 0) continue;
      operands.weights.push_back(slice);
      operands.gradients.push_back(slice.grad());
      if (options.momentum() != 0) operands.state[0].push_back(state_of(slice, 1).front());
    }
    if (operands.weights.empty()) continue;
    detail::kernels::table_for(divisor).sgd(
        operands, {options.lr(), options.momentum(), options.weight_decay(), options.nesterov()});
  }
}

}  // namespace tandem
