#pragma once

#include <algorithm>

#include "cost/cluster.h"
#include "cost/workload.h"

namespace tandem::detail::cost {

/// One training step of one rank.
struct StepPlan {
  double seconds = 0;
  /// How long each lane is busy. Compute counts as busy while it waits for the host's launches.
  double compute_seconds = 0;
  double communication_seconds = 0;
  /// Recomputation included.
  double flops = 0;
  /// Bytes sent: in gathers, in reductions, and in sums across shard groups.
  double gathered = 0;
  double reduced = 0;
  double summed = 0;
  /// Bytes that the busiest node sends to other nodes.
  double sent_by_node = 0;
  /// Bytes of offloaded state that come from the host. As many go back.
  double uploaded = 0;
  /// How long compute waits for those copies.
  double offload_seconds = 0;
  /// Bytes sent in the all-to-alls of experts, attention and Muon, and how long they take.
  double all_to_all = 0;
  double all_to_all_seconds = 0;
  /// Of the update, on the rank that has the most to do: from the gradients' norm on.
  double update_seconds = 0;

  /// Of communication.
  double exposed_seconds() const {
    return std::max(seconds - compute_seconds - offload_seconds, 0.0);
  }
  double sent() const { return gathered + reduced + summed + all_to_all; }
};

/// Drives the engine's Schedule through steps, and times its operations on its lanes.
StepPlan simulate_step(const Workload& workload, const Job& job, const Cluster& cluster);

}  // namespace tandem::detail::cost
