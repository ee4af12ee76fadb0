#pragma once

#include <vector>

#include "cost/workload.h"

namespace tandem::detail::cost {

/// A unit's flat arrays as the engine lays them out: whole, and with their padding.
struct UnitSize {
  /// Of the parameters that have master weights.
  double elements = 0;
  /// The part of those that is gathered in FP8.
  double fp8_elements = 0;
  /// What those take in a weight buffer.
  double bytes = 0;
  /// Of the parameters that are frozen for good, which have an array of their own.
  double frozen_bytes = 0;
  /// Whether it has a gradient shard and optimizer state.
  bool is_trained = false;
};

/// The root comes last.
std::vector<UnitSize> unit_sizes(const Workload& workload, const Job& job);

double total_of(const std::vector<UnitSize>& sizes, double UnitSize::* figure);

}  // namespace tandem::detail::cost
