#pragma once

#include <string>

#include "cost/cluster.h"
#include "cost/remedies.h"
#include "cost/workload.h"

// What to tell a user whose job does not fit.
namespace tandem::detail::cost {

/// Lines on the fastest flags with which it fits. One set keeps the arithmetic, if any does.
std::string remedies_text(const Model& model, const Job& job, const Cluster& cluster,
                          const Command& command);

/// Whole lines on the expert size with which a job that fits would be faster, or nothing.
std::string faster_text(const Model& model, const Job& job, const Cluster& cluster,
                        const Command& command);

/// Lines on what holds a rank's memory, and on the remedies.
std::string advise(const Model& model, const Job& job, Cluster cluster,
                   const Command& command = {});

/// The same for a model of which only the weights are known. `experts` is as `Model::experts`.
std::string advise(const Workload& weights, const Job& job, const Cluster& cluster,
                   const Command& command, std::int64_t experts = 1);

}  // namespace tandem::detail::cost
