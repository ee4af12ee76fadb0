#include "cost/memory.h"

#include <algorithm>
#include <numeric>

namespace tandem::detail {
namespace {

constexpr double kFloat = 4;

int moments(Purpose purpose) { return purpose == Purpose::kAdamW ? 2 : 1; }

Footprint peak_footprint(const Workload& workload, const Job& job, Purpose purpose) {
  Footprint live;
  Footprint peak;
  const double repeats = purpose == Purpose::kInference ? 0 : job.together() - 1;
  // A pass that repeats is highest in its first run or in its last.
  const auto run = [&](const Pass& pass) {
    const auto others = pass.change * repeats;
    for (const auto& high : {live + pass.rise, live + others + pass.rise}) {
      if (high.total() > peak.total()) peak = high;
    }
    live = live + others + pass.change;
  };
  if (purpose == Purpose::kInference) {
    run(workload.before.inference);
    for (const auto& unit : workload.units) run(unit.inference);
    run(workload.after.inference);
    return peak;
  }
  const int units = static_cast<int>(workload.units.size());
  run(workload.before.training.forward);
  for (int unit = 0; unit < units; ++unit) run(passes_of(workload, job, unit).forward);
  run(workload.after.training.forward);
  run(workload.after.training.backward);
  for (int unit = units - 1; unit >= 0; --unit) run(passes_of(workload, job, unit).backward);
  run(workload.before.training.backward);
  return peak;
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
  plan.gradients = plan.weights;
  plan.optimizer = moments(purpose) * plan.weights;
  if (!options.alone) plan.buffers += (job.packs() ? 1.5 : 1) * kFloat * (root + (2 * largest));
  return plan;
}

// What exists whole, in fp32, beside the shards while a model is built: the root at the end, and
// before it has a shard, its first part and a unit.
double whole_at_start(const Workload& workload, const Job& job) {
  const double before = count_parameters(workload.before);
  const double root = before + count_parameters(workload.after);
  double most = root;
  for (const auto& unit : workload.units)
    most = std::max(most, before + count_parameters(unit) - (root / job.shard_size));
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
    plan.weights = plan.gradients = kFloat * count;
    plan.optimizer = moments(purpose) * plan.weights;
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

}  // namespace tandem::detail
