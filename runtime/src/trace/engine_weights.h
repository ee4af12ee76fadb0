#pragma once

#include <vector>

#include "cost/workload.h"
#include "engine/engine_state.h"

namespace tandem::detail {

/// An attached engine's weights, for the planner: the units by their index, and then the root.
inline std::vector<cost::Weights> engine_weights(const Engine& engine) {
  std::vector<cost::Weights> all;
  for (auto* unit : engine.state().model().scheduled_units()) {
    auto& weights = all.emplace_back();
    for (const auto& parameter : unit->parameters()) {
      weights.counts.push_back(parameter.slot.count);
      if (!parameter.trained) weights.frozen += cost::real(parameter.slot.count);
    }
    for (const auto& parameter : unit->frozen_parameters())
      weights.stored_frozen.push_back(parameter.slot.count);
  }
  return all;
}

}  // namespace tandem::detail
