#include "muon/orthogonalizer.h"

#include <torch/optim/sgd.h>

#include <utility>

#include "hash.h"
#include "optim/options.h"
#include "tandem/error.h"

namespace tandem::detail {

kernels::SgdSettings matrix_settings(const Preconditioner::ParamGroup& group) {
  const auto& options = options_of<torch::optim::SGDOptions>("Muon", group, "SGD");
  return {options.lr(), options.momentum(), options.weight_decay(), options.nesterov()};
}

Orthogonalizer::Orthogonalizer(const std::vector<MuonWeight>& weights, int rank, int ranks,
                               int shard_size, const MuonOptions& options)
    : rank_(rank), ranks_(ranks), shard_size_(shard_size), options_(options) {
  for (const auto& weight : weights) weights_.emplace(weight.slice.unsafeGetTensorImpl(), weight);
}

std::string Orthogonalizer::prepare(const ParamGroup& group) {
  std::vector<const MuonWeight*> active;
  for (const auto& slice : group.params()) {
    const auto found = weights_.find(slice.unsafeGetTensorImpl());
    if (found == weights_.end()) {
      throw Error(
          "[Muon] its first group has gained a slice that is not of its matrices; leave that in "
          "one of the other groups");
    }
    if (slice.grad().defined()) active.push_back(&found->second);
  }
  if (active != active_ || description_.empty()) {
    active_ = std::move(active);
    plan_rounds();
  }
  return description_;
}

void Orthogonalizer::plan_rounds() {
  std::vector<MatrixWeight> layouts;
  std::vector<std::int64_t> begins;
  std::uint64_t hash = combine(options_.round_elements, options_.ns_steps);
  for (const auto* weight : active_) {
    layouts.push_back(weight->layout);
    begins.push_back(weight->begin);
    hash = combine(hash, hash_bytes(weight->name));
    for (const auto rows : weight->layout.row_counts) hash = combine(hash, rows);
  }
  const MatrixOwners owners(std::move(layouts), ranks_, shard_size_, options_.round_elements);
  rounds_.clear();
  for (const auto& matrices : owners.rounds())
    rounds_.emplace_back(owners, matrices, rank_, begins);
  description_ = concat("Muon with gradients for ", active_.size(),
                        " weights, whose names, marks and options hash to ", hash);
}

void Orthogonalizer::accumulate(const ParamGroup& group,
                                const kernels::UpdateOperands& operands) const {
  kernels::table_for(operands.gradients[0]).muon_momentum(operands, matrix_settings(group));
}

void Orthogonalizer::transform(WorldState& world) const {
  std::vector<at::Tensor> gradients;
  gradients.reserve(active_.size());
  for (const auto* weight : active_) gradients.push_back(weight->slice.grad());
  for (const auto& round : rounds_) round.run(world, gradients, {options_.ns_steps, options_.eps});
}

}  // namespace tandem::detail
