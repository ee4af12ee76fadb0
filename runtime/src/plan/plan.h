#pragma once

#include <optional>

#include "cost/cluster.h"
#include "cost/memory.h"
#include "cost/remedies.h"
#include "cost/simulator.h"
#include "tandem/tool.h"

namespace tandem::detail::cost {

/// All that `tandem plan` prints.
struct Plan {
  /// With its batches and dtype worked out.
  tool::PlanRequest request;
  Command command;
  Model model;
  Workload workload;
  Job job;
  Cluster cluster;
  StepPlan step;
  /// With room for the busiest rank.
  std::optional<int> fewest_recomputed;
  /// Of one rank's step, without recomputation.
  double model_flops = 0;

  /// By how much Muon makes a step longer than AdamW would, as a share of that.
  double muon_cost() const;
  MemoryPlan memory(Purpose purpose, bool sharded = true) const;
  /// Of training, on a rank with that `Job::expert_load`.
  MemoryPlan memory_with_load(double expert_load) const;
  /// Whether ranks can get different loads, and the planner can tell what those take.
  bool has_uneven_loads() const { return job.expert_size > 1 && !model.measurement; }
  /// The highest load that fits, rounded down to tenths. Empty if the job does not fit, or no
  /// rank's load can differ.
  std::optional<double> most_expert_load() const;
  /// What a rank sends in a step of plain data parallelism: one all-reduce of the gradients.
  double sent_if_replicated() const;
  /// What the ranks of a full node offload together.
  double host_bytes_by_node(Purpose purpose) const;
  double tokens_per_second() const;
};

/// Throws if the settings contradict each other.
Plan make_plan(tool::PlanRequest request);

}  // namespace tandem::detail::cost
