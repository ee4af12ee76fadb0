#include "muon/orthogonalizer.h"

#include <ATen/ATen.h>
#include <torch/optim/sgd.h>

#include <map>
#include <utility>

#include "hash.h"
#include "optim/options.h"
#include "optim/pieces.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

kernels::SgdSettings matrix_settings(const Preconditioner::ParamGroup& group) {
  const auto& options = options_of<torch::optim::SGDOptions>("Muon", group, "SGD");
  return {options.lr(), options.momentum(), options.weight_decay(), options.nesterov()};
}

// That of its first matrix, which in most weights is that of all.
double scale_of(const MuonWeight& weight) {
  return rms_scale(weight.layout.row_counts.front(), weight.layout.columns);
}

}  // namespace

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
  std::vector<MatrixSlice> slices;
  std::uint64_t hash = combine(options_.round_elements, options_.ns_steps);
  for (const auto* weight : active_) {
    layouts.push_back(weight->layout);
    slices.push_back({weight->begin, scale_of(*weight)});
    hash = combine(hash, hash_bytes(weight->name));
    for (const auto rows : weight->layout.row_counts) hash = combine(hash, rows);
  }
  const MatrixOwners owners(std::move(layouts), ranks_, shard_size_, options_.round_elements);
  rounds_.clear();
  for (const auto& matrices : owners.rounds())
    rounds_.emplace_back(owners, matrices, rank_, slices);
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

// The gradients are orthogonal by now, so what is left is SGD without momentum.
void Orthogonalizer::update(Optimizer& optimizer, const at::Tensor& skip) const {
  const auto& group = optimizer.param_groups().front();
  const auto settings = matrix_settings(group);
  std::map<double, std::vector<SlicePiece>> by_scale;
  for (auto& piece : pieces_to_update(optimizer, group)) {
    piece.tensors.state.clear();
    by_scale[scale_of(weights_.at(piece.slice))].push_back(std::move(piece));
  }
  for (const auto& [scale, pieces] : by_scale) {
    const auto operands = fused_operands(optimizer, pieces, at::full_like(skip, 1 / scale), skip);
    kernels::table_for(operands.weights[0])
        .sgd(operands, {settings.lr, 0, settings.weight_decay, false});
  }
}

}  // namespace tandem::detail
