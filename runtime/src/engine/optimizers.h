#pragma once

#include <torch/optim/optimizer.h>

#include <string>
#include <vector>

#include "engine/model.h"
#include "engine/step_totals.h"

namespace tandem::detail {

using Optimizers = std::vector<torch::optim::Optimizer*>;

/// Throws unless the optimizers work element by element, on distinct slices of `model`.
void check_optimizers(const Optimizers& optimizers, const Model& model);

/// Each group's learning rate, for the ranks to compare.
std::vector<std::string> describe_learning_rates(const Optimizers& optimizers);

/// Updates the slices that have gradients, as `decision` says.
void run_optimizers(const Optimizers& optimizers, const StepTotals::Decision& decision);

}  // namespace tandem::detail
