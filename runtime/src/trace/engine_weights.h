#pragma once

#include <vector>

#include "cost/workload.h"
#include "engine/engine_state.h"

namespace tandem::detail {

/// An attached engine's weights, for the planner: the units by their index, and then the root.
inline std::vector<cost::Weights> engine_weights(EngineState& engine) {
  std::vector<cost::Weights> all;
  for (auto* unit : engine.model().scheduled_units()) {
    auto& weights = all.emplace_back();
    weights.is_recomputable = !unit->has_weight_calls();
    for (const auto& parameter : unit->parameters()) {
      if (parameter.in_fp8) weights.in_fp8.insert(weights.counts.size());
      weights.counts.push_back(parameter.slot.count);
      if (!parameter.trained) weights.frozen += cost::real(parameter.slot.count);
    }
    for (const auto& parameter : unit->frozen_parameters()) {
      if (parameter.in_fp8) weights.frozen_in_fp8.insert(weights.stored_frozen.size());
      weights.stored_frozen.push_back(parameter.slot.count);
    }
  }
  return all;
}

}  // namespace tandem::detail
