#pragma once

#include <cstdint>
#include <string>

#include "cost/cluster.h"
#include "cost/remedies.h"
#include "cost/workload.h"

// What to tell a user whose job does not fit.
namespace tandem::detail::cost {

/// A running job's cluster has rates that rank the remedies, but may be far from its own.
enum class StepTimes : std::uint8_t { kLeftOut, kShown };

/// Lines on the fastest flags with which it fits. One set keeps the arithmetic, if any does.
std::string remedies_text(const Model& model, const Job& job, const Cluster& cluster,
                          StepTimes times = StepTimes::kLeftOut);

/// Lines on what holds a rank's memory, and on the remedies.
std::string advise(const Model& model, const Job& job, Cluster cluster);

/// The same for a model of which only the weights are known.
std::string advise(const Workload& weights, const Job& job, const Cluster& cluster);

}  // namespace tandem::detail::cost
