#include "optim/fused.h"

#include <ATen/ATen.h>

#include <utility>

#include "tandem/optim.h"

namespace tandem::detail {
namespace {

[[noreturn]] void refuse_archive() {
  throw Error(
      "[Optimizer] its state is sharded, so an archive would hold one rank's part of it; use "
      "tandem::Checkpoints");
}

}  // namespace

FusedOptimizer::FusedOptimizer(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                               std::unique_ptr<torch::optim::OptimizerOptions> defaults)
    : Optimizer(std::vector<torch::optim::OptimizerParamGroup>(), std::move(defaults)) {
  for (const auto& group : groups) add_param_group(group);
}

at::Tensor FusedOptimizer::step(LossClosure /*closure*/) {
  throw Error("[Optimizer] write engine.step(optimizer) for optimizer.step()");
}

void FusedOptimizer::save(torch::serialize::OutputArchive& /*archive*/) const { refuse_archive(); }

void FusedOptimizer::load(torch::serialize::InputArchive& /*archive*/) { refuse_archive(); }

const std::vector<at::Tensor>& FusedOptimizer::state_of(const at::Tensor& slice, int moments) {
  auto& entry = state_[slice.unsafeGetTensorImpl()];
  if (!entry) entry = std::make_unique<FusedState>();
  auto& tensors = dynamic_cast<FusedState&>(*entry).tensors;
  if (tensors.empty()) tensors.push_back(at::zeros({}, slice.options()));
  while (std::cmp_less_equal(tensors.size(), moments)) {
    tensors.insert(tensors.end() - 1, at::zeros_like(slice));
  }
  return tensors;
}

}  // namespace tandem::detail
