#pragma once

#include <c10/util/accumulate.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "cost/workload.h"
#include "engine/engine_state.h"
#include "muon/as_matrices.h"

namespace tandem::detail {

/// An attached engine's weights, for the planner: the units by their index, and then the root.
inline std::vector<cost::Weights> engine_weights(EngineState& engine) {
  std::vector<cost::Weights> all;
  for (auto* unit : engine.model().scheduled_units()) {
    auto& weights = all.emplace_back();
    weights.is_recomputable = !unit->has_weight_calls();
    for (const auto& parameter : unit->parameters()) {
      const auto index = weights.counts.size();
      weights.counts.push_back(c10::multiply_integers(parameter.shape));
      if (parameter.in_fp8) weights.in_fp8.insert(index);
      if (parameter.experts) weights.experts.insert(index);
      if (!parameter.trained) {
        weights.frozen += cost::real(weights.counts.back());
      } else if (const auto matrices = as_matrices(parameter)) {
        weights.matrices[index] = {matrices->row_counts, matrices->columns, matrices->stacked};
      }
    }
    for (const auto& parameter : unit->frozen_parameters()) {
      const auto index = weights.stored_frozen.size();
      weights.stored_frozen.push_back(c10::multiply_integers(parameter.shape));
      if (parameter.in_fp8) weights.frozen_in_fp8.insert(index);
      if (parameter.experts) weights.frozen_experts.insert(index);
    }
  }
  return all;
}

/// What an expert size has to divide for all of an attached engine's experts; 1 if it has none.
inline std::int64_t common_experts(EngineState& engine) {
  std::int64_t common = 0;
  const auto note = [&](const auto& parameters) {
    for (const auto& parameter : parameters) {
      if (parameter.experts) common = std::gcd(common, parameter.shape.front());
    }
  };
  for (auto* unit : engine.model().scheduled_units()) {
    note(unit->parameters());
    note(unit->frozen_parameters());
  }
  return std::max<std::int64_t>(common, 1);
}

}  // namespace tandem::detail
