#include "cost/memory.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <ranges>
#include <span>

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

// Of the parameters that have fp32 shards.
double trained_share(const Workload& workload) {
  const double all = count_parameters(workload, &Weights::in_fp32);
  return all > 0 ? count_parameters(workload, &Weights::trained) / all : 1;
}

double sum_of(const std::vector<double>& lengths) {
  return std::reduce(lengths.begin(), lengths.end());
}

// The elements of the root's buffer, which comes last, and of `count` that hold any other unit.
double buffer_elements(const std::vector<double>& lengths, int count) {
  const auto units = std::span(lengths).first(lengths.size() - 1);
  return lengths.back() + (units.empty() ? 0 : count * std::ranges::max(units));
}

// What the engine and the optimizer keep.
MemoryPlan sharded_state(const Workload& workload, const Job& job, Purpose purpose) {
  const auto lengths = flat_lengths(workload, job.shard_size);
  const auto frozen = flat_lengths(workload, job.shard_size, &Weights::stored_frozen);
  const auto options = schedule_options(job);
  const auto units = static_cast<int>(workload.units.size());
  const int buffers = options.unit_buffers(units);
  // A single rank computes with the frozen shards themselves.
  auto gathered = lengths;
  if (!options.single_rank) std::ranges::transform(lengths, frozen, gathered.begin(), std::plus());

  MemoryPlan plan;
  const double shards = kFloat * sum_of(lengths) / job.shard_size;
  plan.weights = shards + (job.width * sum_of(frozen) / job.shard_size);
  if (!options.binds_shards()) {
    plan.buffers =
        job.width * (buffers == units ? sum_of(gathered) : buffer_elements(gathered, buffers));
  }
  if (purpose == Purpose::kInference) return plan;
  plan.gradients = trained_share(workload) * shards;
  plan.optimizer = (moments(purpose) * plan.gradients) + (job.weight_copies * shards);
  if (!options.single_rank)
    plan.buffers += (job.packs() ? 1.5 : 1) * kFloat * buffer_elements(lengths, 2);
  return plan;
}

double frozen_elements(const Weights& weights) { return weights.total() - weights.in_fp32(); }

double stored_bytes(const Weights& weights, const Job& job) {
  return (kFloat * weights.in_fp32()) + (job.width * frozen_elements(weights));
}

// What a rank owns of each frozen weight, at most `part` elements, is fingerprinted in pieces, with
// an fp32 and an int64 copy. By then the whole weights before it are gone.
double fingerprint_bytes(const Weights& weights, double part, bool cuda) {
  constexpr double kBytesPerElement = 12;
  const double piece = cuda ? 1 << 22 : 1 << 16;
  double most = 0;
  double gone = 0;
  for (const auto count : weights.stored_frozen) {
    most = std::max(most, (kBytesPerElement * std::min({piece, part, real(count)})) - gone);
    gone += kFloat * real(count);
  }
  return most;
}

// The bytes that exist whole, in fp32, beside the shards while a model is built: the root at the
// end, and before it has a shard, its first part and a unit.
double whole_at_start(const Workload& workload, const Job& job, bool cuda) {
  const double before = workload.early_root.total();
  // Of the shards that do not exist yet.
  double missing = stored_bytes(workload.early_root, job) + stored_bytes(workload.late_root, job);
  const double early_gone = kFloat * frozen_elements(workload.early_root);
  // The root's two parts are sharded as one.
  const double root_part =
      (frozen_elements(workload.early_root) + frozen_elements(workload.late_root)) / job.shard_size;
  double most = (kFloat * (before + workload.late_root.total())) +
                std::max(fingerprint_bytes(workload.early_root, root_part, cuda),
                         fingerprint_bytes(workload.late_root, root_part, cuda) - early_gone);
  for (const auto& unit : std::views::reverse(workload.units)) {
    const double whole = (kFloat * (before + unit.total())) +
                         fingerprint_bytes(unit, frozen_elements(unit) / job.shard_size, cuda);
    most = std::max(most, whole - (missing / job.shard_size));
    missing += stored_bytes(unit, job);
  }
  return most;
}

MemoryPlan complete(MemoryPlan plan, const Footprint& footprint, const Cluster& cluster) {
  plan.activations = footprint.activations;
  plan.logits = footprint.logits;
  plan.overhead = cluster.fixed_overhead + (cluster.overhead_share * plan.tensors());
  return plan;
}

MemoryPlan while_building(const MemoryPlan& state, const Workload& workload, const Job& job,
                          const Cluster& cluster) {
  return complete(
      {.weights = state.weights, .buffers = whole_at_start(workload, job, cluster.cuda)}, {},
      cluster);
}

}  // namespace

MemoryPlan step_memory(const Workload& workload, const Job& job, const Cluster& cluster,
                       Purpose purpose) {
  return complete(sharded_state(workload, job, purpose), peak_footprint(workload, job, purpose),
                  cluster);
}

MemoryPlan sharded_memory(const Workload& workload, const Job& job, const Cluster& cluster,
                          Purpose purpose) {
  const auto running = step_memory(workload, job, cluster, purpose);
  const auto starting = while_building(running, workload, job, cluster);
  return starting.total() > running.total() ? starting : running;
}

MemoryPlan replicated_memory(const Workload& workload, const Job& job, const Cluster& cluster,
                             Purpose purpose) {
  const double count = count_parameters(workload);
  MemoryPlan plan{.weights = job.width * count};
  if (purpose != Purpose::kInference) {
    const double in_fp32 = count_parameters(workload, &Weights::in_fp32);
    plan.buffers = job.width < kFloat ? job.width * in_fp32 : 0;  // the copy in the compute dtype
    plan.weights = (kFloat * in_fp32) + (job.width * (count - in_fp32));
    plan.gradients = kFloat * count_parameters(workload, &Weights::trained);
    plan.optimizer = moments(purpose) * plan.gradients;
  }
  return complete(plan, peak_footprint(workload, job, purpose), cluster);
}

std::optional<int> fewest_recomputed(const Workload& workload, Job job, const Cluster& cluster) {
  const auto state = sharded_state(workload, job, Purpose::kAdamW);
  if (!while_building(state, workload, job, cluster).fits(cluster)) return std::nullopt;
  for (job.recompute = 0; job.recompute <= std::ssize(workload.units); ++job.recompute) {
    if (complete(state, peak_footprint(workload, job, Purpose::kAdamW), cluster).fits(cluster))
      return job.recompute;
  }
  return std::nullopt;
}

}  // namespace tandem::detail::cost
