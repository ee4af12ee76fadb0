#pragma once

#include <vector>

#include "cost/workload.h"

namespace tandem::detail::cost {

/// A flat array as the engine lays it out: whole, and with its padding.
struct ArraySize {
  double elements = 0;
  /// The part of those that is gathered in FP8.
  double fp8_elements = 0;
  /// What all take in a weight buffer.
  double bytes = 0;
};

struct UnitSize {
  /// Of the parameters that have master weights, and of those that are frozen for good.
  ArraySize mastered;
  ArraySize frozen;
  /// Whether it has a gradient shard and optimizer state.
  bool is_trained = false;
};

/// The root comes last.
std::vector<UnitSize> unit_sizes(const Workload& workload, const Job& job);

/// Of the arrays that have master weights.
double total_of(const std::vector<UnitSize>& sizes, double ArraySize::* figure);

}  // namespace tandem::detail::cost
