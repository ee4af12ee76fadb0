#pragma once

#include <cstdint>
#include <string>

#include "tandem/engine.h"
#include "tandem/matrices.h"
#include "tandem/optim.h"

namespace tandem {

struct MuonOptions {
  /// These two are for Muon and AdamW alike. Only parameters of two or more dimensions decay.
  double lr = 1e-3;
  double weight_decay = 0.1;

  // For the matrices, as in torch.optim.Muon.
  double momentum = 0.95;
  bool nesterov = true;
  /// The number of Newton-Schulz iterations.
  int ns_steps = 5;
  /// The least norm that a matrix is divided by.
  double eps = 1e-7;

  // For all else.
  double beta1 = 0.9;
  double beta2 = 0.95;
  double adamw_eps = 1e-8;

  /// About how many elements of matrices a rank orthogonalises between two exchanges, which takes
  /// some 8 bytes for each. 0 chooses it from the model, and at most 2^27. It is never less than
  /// the largest matrix.
  std::int64_t round_elements = 0;
};

/// How a model's parameters that have slices divide between the two algorithms.
struct MuonCounts {
  /// Each expert's, and each part of a joined weight, counts as one.
  std::int64_t matrices = 0;
  std::int64_t matrix_elements = 0;
  std::int64_t adamw_elements = 0;
};

/// `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"` for the matrices of an engine's units,
/// and `tandem::AdamW` for all its other parameters. Each matrix is orthogonalised once in a step,
/// on one rank.
///
/// The matrices are the units' 2-D parameters, and the members of 3-D ones that `mark_experts` or
/// `mark_joined` has marked. Embeddings (see tandem/matrices.h) and the root's parameters are not.
///
/// Group 0 has the matrices, and keeps its rate, decay, momentum and `nesterov` in
/// `torch::optim::SGDOptions`. Group 1 has the other parameters of two or more dimensions and
/// group 2 the rest, both with `torch::optim::AdamWOptions`.
class Muon final : public Optimizer {
 public:
  /// The engine is attached. Throws if the model has no such matrix. All ranks call it.
  explicit Muon(const Engine& engine, const MuonOptions& options = {});

  const MuonCounts& counts() const { return counts_; }

 private:
  bool needs_state(const std::string& name,
                   const torch::optim::OptimizerOptions& options) const override;
  void update(const at::Tensor& divisor, const at::Tensor& skip) override;

  MuonCounts counts_;
};

}  // namespace tandem
