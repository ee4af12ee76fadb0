#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "muon/round.h"
#include "optim/placement.h"
#include "schedule/matrix_owners.h"
#include "tandem/muon.h"

namespace tandem::detail {

/// A parameter that Muon takes.
struct MuonWeight {
  std::string name;
  MatrixWeight layout;
  /// This rank's part of it, and that part's first element.
  at::Tensor slice;
  std::int64_t begin;
};

/// Muon proper, for the matrices.
class Orthogonalizer final : public Preconditioner {
 public:
  /// `shard_size` is not 0.
  Orthogonalizer(const std::vector<MuonWeight>& weights, int rank, int ranks, int shard_size,
                 const MuonOptions& options);

  std::string prepare(const ParamGroup& group) override;
  void accumulate(const ParamGroup& group, const kernels::UpdateOperands& operands) const override;
  void transform(WorldState& world) const override;
  /// The first group's part of `Optimizer::update`.
  void update(Optimizer& optimizer, const at::Tensor& skip) const;

 private:
  void plan_rounds();

  /// By their slices.
  std::unordered_map<const void*, MuonWeight> weights_;
  int rank_;
  int ranks_;
  int shard_size_;
  MuonOptions options_;

  /// The weights that have a gradient, and what follows from them.
  std::vector<const MuonWeight*> active_;
  std::vector<MuonRound> rounds_;
  std::string description_;
};

}  // namespace tandem::detail
