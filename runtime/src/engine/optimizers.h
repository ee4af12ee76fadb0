#pragma once

#include <torch/optim/optimizer.h>

#include <string>
#include <vector>

#include "engine/model.h"
#include "engine/step_totals.h"
#include "optim/pieces.h"
#include "optim/placement.h"
#include "tandem/engine.h"
#include "tandem/optim.h"

namespace tandem::detail {

using Optimizers = std::vector<torch::optim::Optimizer*>;

/// Whether optimizers get pieces of their slices, which only a `tandem::Optimizer` can take.
inline bool updates_pieces(const EngineOptions& options) {
  return options.offload != Offload::kNone || options.state_dtype != at::kFloat;
}

/// Throws unless the optimizers work element by element, on distinct slices of `model`, and can do
/// so with these options.
void check_optimizers(const Optimizers& optimizers, const Model& model,
                      const EngineOptions& options);

/// Each group's learning rate, for the ranks to compare.
std::vector<std::string> describe_learning_rates(const Optimizers& optimizers);

/// Those that have a `Preconditioner`.
std::vector<Optimizer*> preconditioned(const Optimizers& optimizers);

/// Updates the whole fp32 slices that have gradients, as `decision` says.
void run_optimizers(const Optimizers& optimizers, const StepTotals::Decision& decision);

/// What an optimizer has to update in this step: whole slices, with their state and origins.
struct OptimizerWork {
  Optimizer* optimizer;
  std::vector<SlicePiece> slices;
};
/// For `update_pieces`. It makes the state that is missing, and leaves out what `pass` does not
/// use.
std::vector<OptimizerWork> work_of(const Optimizers& optimizers, const Model& model,
                                   UpdatePass pass = UpdatePass::kUpdate);

/// Names a slice's elements by their parameter alone, for stochastic rounding.
kernels::SliceOrigin slice_origin(const Parameter& parameter);

}  // namespace tandem::detail
