#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cost/cluster.h"
#include "cost/workload.h"

// What to tell a user whose job has run out of memory.
namespace tandem::detail::cost {

/// A job that trains on the same samples in each step as the one that did not fit.
struct Remedy {
  Job job;
  /// How it differs, in the trainer's flags.
  std::vector<std::string> changes;
  /// As predicted, for one rank and step.
  double bytes = 0;
  double seconds = 0;
};

/// The jobs on the same ranks that fit with AdamW, the fastest first. None changes all the flags
/// that a faster one does and more.
std::vector<Remedy> find_remedies(const Model& model, const Job& job, const Cluster& cluster);

/// The leanest job on the fewest ranks with which it fits, of twice as many, four times, and so on.
/// Its global batch grows only if it has to, to a multiple of the ranks.
std::optional<Remedy> find_more_ranks(const Model& model, const Job& job, const Cluster& cluster);

/// Lines on what holds a rank's memory, and on the remedies.
std::string advise(const Model& model, const Job& job, Cluster cluster);

/// The same for a model of which only the weights are known.
std::string advise(const Workload& weights, const Job& job, const Cluster& cluster);

}  // namespace tandem::detail::cost
