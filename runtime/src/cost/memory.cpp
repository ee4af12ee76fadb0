#include "cost/memory.h"

#include <algorithm>
#include <numeric>
#include <ranges>

namespace tandem::detail::cost {
namespace {

int moments(Purpose purpose) { return purpose == Purpose::kAdamW ? 2 : 1; }

Footprint peak_footprint(const Workload& workload, const Job& job, Purpose purpose) {
  Footprint live;
  Footprint peak;
  const auto run = [&](const Pass& pass) {
    if ((live + pass.rise).total() > peak.total()) peak = live + pass.rise;
    live = live + pass.change;
  };
  if (purpose == Purpose::kInference) {
    run(workload.before.inference);
    for (const auto& call : workload.calls) run(call.inference);
    run(workload.after.inference);
    return peak;
  }
  run(workload.before.training.forward);
  for (const auto& call : workload.calls) run(passes_of(call, job).forward);
  run(workload.after.training.forward);
  run(workload.after.training.backward);
  for (const auto& call : std::views::reverse(workload.calls)) run(passes_of(call, job).backward);
  run(workload.before.training.backward);
  return peak;
}

double trained_share(const Workload& workload) {
  double frozen = workload.early_root.frozen + workload.late_root.frozen;
  for (const auto& unit : workload.units) frozen += unit.frozen;
  return frozen > 0 ? 1 - (frozen / count_parameters(workload)) : 1;
}

// What the engine and the optimizer keep.
MemoryPlan sharded_state(const Workload& workload, const Job& job, Purpose purpose) {
  auto lengths = flat_lengths(workload, job.shard_size);
  const double all = std::reduce(lengths.begin(), lengths.end());
  const double root = lengths.back();
  lengths.pop_back();
  const double largest = lengths.empty() ? 0 : std::ranges::max(lengths);
  const auto options = schedule_options(job);
  const int buffers = options.unit_buffers(static_cast<int>(lengths.size()));
  const bool each_has_its_own = buffers == std::ssize(lengths);

  MemoryPlan plan;
  plan.weights = kFloat * all / job.shard_size;
  if (!options.binds_shards())
    plan.buffers = job.width * (each_has_its_own ? all : root + (buffers * largest));
  if (purpose == Purpose::kInference) return plan;
  plan.gradients = trained_share(workload) * plan.weights;
  plan.optimizer = (moments(purpose) * plan.gradients) + (job.weight_copies * plan.weights);
  if (!options.single_rank)
    plan.buffers += (job.packs() ? 1.5 : 1) * kFloat * (root + (2 * largest));
  return plan;
}

// What exists whole, in fp32, beside the shards while a model is built: the root at the end, and
// before it has a shard, its first part and a unit.
double whole_at_start(const Workload& workload, const Job& job) {
  const double before = workload.early_root.total();
  const double root = before + workload.late_root.total();
  double most = root;
  for (const auto& unit : workload.units)
    most = std::max(most, before + unit.total() - (root / job.shard_size));
  return kFloat * most;
}

MemoryPlan complete(MemoryPlan plan, const Footprint& footprint, const Cluster& cluster) {
  plan.activations = footprint.activations;
  plan.logits = footprint.logits;
  plan.overhead = cluster.fixed_overhead + (cluster.overhead_share * plan.tensors());
  return plan;
}

}  // namespace

MemoryPlan sharded_memory(const Workload& workload, const Job& job, const Cluster& cluster,
                          Purpose purpose) {
  const auto state = sharded_state(workload, job, purpose);
  const auto running = complete(state, peak_footprint(workload, job, purpose), cluster);
  const auto starting =
      complete({.weights = state.weights, .buffers = whole_at_start(workload, job)}, {}, cluster);
  return starting.total() > running.total() ? starting : running;
}

MemoryPlan replicated_memory(const Workload& workload, const Job& job, const Cluster& cluster,
                             Purpose purpose) {
  const double count = count_parameters(workload);
  MemoryPlan plan{.weights = job.width * count};
  if (purpose != Purpose::kInference) {
    plan.buffers = job.width < kFloat ? plan.weights : 0;  // the copy in the compute dtype
    plan.weights = kFloat * count;
    plan.gradients = trained_share(workload) * plan.weights;
    plan.optimizer = moments(purpose) * plan.gradients;
  }
  return complete(plan, peak_footprint(workload, job, purpose), cluster);
}

std::optional<int> fewest_recomputed(const Workload& workload, Job job, const Cluster& cluster) {
  const auto state = sharded_state(workload, job, Purpose::kAdamW);
  for (job.recompute = 0; job.recompute <= std::ssize(workload.units); ++job.recompute) {
    if (complete(state, peak_footprint(workload, job, Purpose::kAdamW), cluster).fits(cluster))
      return job.recompute;
  }
  return std::nullopt;
}

}  // namespace tandem::detail::cost
