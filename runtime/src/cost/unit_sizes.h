#pragma once

#include <vector>

#include "cost/workload.h"
#include "schedule/layout.h"

namespace tandem::detail::cost {

/// A flat array as the engine lays it out: whole but for other ranks' experts, and with its
/// padding.
struct ArraySize {
  double elements = 0;
  /// The part of those that is gathered in FP8.
  double fp8_elements = 0;
  /// What all take in a weight buffer.
  double bytes = 0;
  /// A rank's shard of those two.
  double part = 0;
  double part_bytes = 0;
  /// The part of `elements`, and of `bytes`, that is experts which are shared out.
  double expert_elements = 0;
  double expert_bytes = 0;
  /// The same, but only if no other rank of the group has those experts, so that none is sent.
  double local_elements = 0;
  double local_bytes = 0;
};

struct UnitSize {
  /// Of the parameters that have master weights, and of those that are frozen for good.
  ArraySize mastered;
  ArraySize frozen;
  /// Whether it has a gradient shard and optimizer state.
  bool is_trained = false;
};

/// Of a unit's parameters that have master weights, on the first rank.
Layout layout_of(const Weights& unit, const Job& job);

/// The root comes last.
std::vector<UnitSize> unit_sizes(const Workload& workload, const Job& job);

/// Of the arrays that have master weights.
double total_of(const std::vector<UnitSize>& sizes, double ArraySize::* figure);

}  // namespace tandem::detail::cost
