#pragma once

#include <torch/optim/optimizer.h>

#include <optional>
#include <string>

#include "tandem/engine.h"
#include "tandem/model_costs.h"

namespace tandem::detail {

/// What a run's first lines say beside what its engine knows.
struct RunTraits {
  /// As `train::describe_run` takes them. Muon has its own.
  int moments = 2;
  const torch::optim::Optimizer* optimizer = nullptr;
  /// For the parameters that a token uses.
  ModelCosts costs;
  int context_size = 1;
  std::optional<double> aux_loss;
};

/// What follows "the auxiliary loss is".
std::string describe_aux_loss(std::optional<double> coefficient);

/// All ranks call it.
std::string describe_run(World& world, const Engine& engine, const RunTraits& traits);

}  // namespace tandem::detail
