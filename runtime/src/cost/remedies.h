#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cost/cluster.h"
#include "cost/memory.h"
#include "cost/workload.h"

// The search for flags with which a job fits.
namespace tandem::detail::cost {

/// A job that trains on the same samples in each step as the one that did not fit.
struct Remedy {
  Job job;
  /// How it differs, in the trainer's flags.
  std::vector<std::string> changes;
  /// Whether it rounds weights, state or products otherwise than that one.
  bool changes_arithmetic = false;
  /// As predicted, for one rank and step.
  MemoryPlan memory;
  double seconds = 0;
};

/// The jobs on the same ranks that fit with AdamW, the fastest first. None changes all the flags
/// that a faster one does and more. None changes the dtypes, offloading or the embedding's units if
/// its other flags are enough.
std::vector<Remedy> find_remedies(const Model& model, const Job& job, const Cluster& cluster);

/// The leanest job with the same dtypes and offloading, on the fewest ranks with which it fits, of
/// twice as many, four times, and so on. Its global batch grows only if it has to, to a multiple of
/// the ranks.
std::optional<Remedy> find_more_ranks(const Model& model, const Job& job, const Cluster& cluster);

}  // namespace tandem::detail::cost
