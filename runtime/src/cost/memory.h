#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "cost/cluster.h"
#include "cost/workload.h"

namespace tandem::detail::cost {

/// SGD has momentum. For inference the weights are frozen, and forward runs without a graph.
enum class Purpose : std::uint8_t { kAdamW, kSgd, kInference, kMuon };

/// Training with the job's own optimizer.
inline Purpose training(const Job& job) { return job.muon ? Purpose::kMuon : Purpose::kAdamW; }
inline const char* optimizer_name(const Job& job) { return job.muon ? "Muon" : "AdamW"; }

/// A rank's bytes at the moment when it holds the most.
struct MemoryPlan {
  double overhead = 0;
  double weights = 0;
  double gradients = 0;
  double optimizer = 0;
  double buffers = 0;
  double activations = 0;
  double logits = 0;
  /// What is offloaded. No other figure includes it.
  double host = 0;

  double tensors() const {
    return weights + gradients + optimizer + buffers + activations + logits;
  }
  double total() const { return overhead + tensors(); }
  /// What counts against `Cluster::memory`.
  double needed(const Cluster& cluster) const {
    return total() + (cluster.memory_is_hosts ? host : 0);
  }
  bool fits(const Cluster& cluster) const {
    return needed(cluster) <= cluster.memory && host <= cluster.host_memory;
  }
};

struct MemoryCategory {
  /// In JSON, and in text.
  const char* key;
  const char* label;
  double MemoryPlan::* bytes;
};

inline constexpr auto kMemoryCategories = std::to_array<MemoryCategory>({
    {"runtime_overhead", "runtime overhead", &MemoryPlan::overhead},
    {"weights", "weights", &MemoryPlan::weights},
    {"gradients", "gradients", &MemoryPlan::gradients},
    {"optimizer_state", "optimizer state", &MemoryPlan::optimizer},
    {"buffers", "buffers", &MemoryPlan::buffers},
    {"activations", "activations", &MemoryPlan::activations},
    {"logits", "logits", &MemoryPlan::logits},
});

/// What the engine and the optimizer keep, without overhead. It needs only the workload's weights.
MemoryPlan state_memory(const Workload& workload, const Job& job, Purpose purpose);
/// In a step.
MemoryPlan step_memory(const Workload& workload, const Job& job, const Cluster& cluster,
                       Purpose purpose);
/// In a step, or while the model is built if that takes more.
MemoryPlan sharded_memory(const Workload& workload, const Job& job, const Cluster& cluster,
                          Purpose purpose);
/// Under plain data parallelism, where each rank has the whole model.
MemoryPlan replicated_memory(const Workload& workload, const Job& job, const Cluster& cluster,
                             Purpose purpose);

/// The least `Job::recompute` with which training fits, if any does.
std::optional<int> fewest_recomputed(const Workload& workload, Job job, const Cluster& cluster);

}  // namespace tandem::detail::cost
