#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "cost/cluster.h"
#include "cost/memory.h"
#include "cost/simulator.h"

namespace tandem::cli {

/// The settings of `tandem plan`; `--help` says what they mean.
struct PlanRequest {
  std::string model;
  int ranks = 1;
  std::int64_t seq_len = 128;
  std::int64_t micro_batch = 0;
  std::optional<std::int64_t> global_batch;
  std::string dtype = "auto";
  int recompute = 0;
  int weight_buffers = 2;
  int shard_size = 0;
  std::string reduce_dtype = "fp32";
  bool no_overlap = false;
  bool plain_layers = false;
  std::string accumulate_by = "batch";

  /// Empty for CPUs.
  std::string gpu;
  std::optional<int> ranks_per_node;
  std::optional<double> flops;
  std::optional<double> memory;
  std::optional<double> memory_bandwidth;
  std::optional<double> intra_bandwidth;
  std::optional<double> inter_bandwidth;
  std::optional<double> latency;

  bool json = false;
};

struct Plan {
  /// With its batches and dtype worked out.
  PlanRequest request;
  detail::Workload workload;
  detail::Job job;
  detail::Cluster cluster;
  detail::StepPlan step;
  std::optional<int> fewest_recomputed;
  /// Of one rank's step, without recomputation.
  double model_flops = 0;

  detail::MemoryPlan memory(detail::Purpose purpose, bool sharded = true) const;
  /// What a rank sends in a step of plain data parallelism: one all-reduce of the gradients.
  double sent_if_replicated() const;
  double tokens_per_second() const;
};

std::string gpu_names();

/// Throws if the settings contradict each other.
Plan make_plan(PlanRequest request);

}  // namespace tandem::cli
