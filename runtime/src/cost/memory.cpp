#include "cost/memory.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <span>
#include <vector>

#include "cost/unit_sizes.h"
#include "cost/update_costs.h"

namespace tandem::detail::cost {
namespace {

// The most that a parameter has.
int moments(Purpose purpose) {
  return purpose == Purpose::kAdamW || purpose == Purpose::kMuon ? 2 : 1;
}

// Over all trained parameters. Muon's matrices have one.
double mean_moments(const Workload& workload, Purpose purpose) {
  const double trained = count_parameters(workload, &Weights::trained);
  if (purpose != Purpose::kMuon || trained == 0) return moments(purpose);
  return 2 - (count_parameters(workload, &Weights::in_matrices) / trained);
}

// The temporaries of libtorch's operations, when they round this many fp32 copies of a piece of a
// bf16 state. Tandem's kernels for a GPU have none.
Pass rounding_pass(int copies, const Job& job, const Cluster& cluster) {
  if (!job.has_bf16_state() || (cluster.cuda && !job.libtorch_kernels)) return {};
  constexpr double kBytesForRandomBits = 21;
  const double piece = cluster.cuda ? 1 << 22 : 1 << 13;
  return {.rise = {piece * ((copies * kFloat) + kBytesForRandomBits)}};
}

// Of the update, when all activations are gone.
Footprint update_footprint(const Workload& workload, const Job& job, const Cluster& cluster,
                           Purpose purpose) {
  auto most = rounding_pass(2 + moments(purpose), job, cluster).rise;
  if (purpose != Purpose::kMuon) return most;
  for (const auto& round : muon_rounds(workload, job))
    most.activations =
        std::max(most.activations, real(cluster.cuda ? round.bytes : round.cpu_bytes));
  return most;
}

// Of forward and backward.
Footprint passes_footprint(const Workload& workload, const Job& job, const Cluster& cluster,
                           Purpose purpose) {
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
  const auto calls = passes_of_calls(workload, job);
  for (const auto* call : calls) run(call->forward);
  run(workload.after.training.forward);
  run(workload.after.training.backward);
  const auto storing = rounding_pass(1, job, cluster);
  for (const auto* call : std::views::reverse(calls)) {
    run(call->backward);
    run(storing);
  }
  run(workload.before.training.backward);
  return peak;
}

Footprint peak_footprint(const Workload& workload, const Job& job, const Cluster& cluster,
                         Purpose purpose) {
  const auto passes = passes_footprint(workload, job, cluster, purpose);
  if (purpose == Purpose::kInference) return passes;
  const auto update = update_footprint(workload, job, cluster, purpose);
  return update.total() > passes.total() ? update : passes;
}

// Of the parameters that have master weights.
double trained_share(const Workload& workload) {
  const double all = count_parameters(workload, &Weights::with_masters);
  return all > 0 ? count_parameters(workload, &Weights::trained) / all : 1;
}

// The root's buffer, which comes last, and `count` that each hold any other unit.
double buffer_bytes(const std::vector<double>& bytes, int count) {
  const auto units = std::span(bytes).first(bytes.size() - 1);
  return bytes.back() + (units.empty() ? 0 : count * std::ranges::max(units));
}

double weight_buffer_bytes(const std::vector<UnitSize>& sizes, const ScheduleOptions& options) {
  if (options.binds_shards()) return 0;
  const bool copies_experts = options.casts || options.replicated;
  std::vector<double> bytes;
  bytes.reserve(sizes.size());
  // A single rank computes with the frozen shards themselves.
  for (const auto& [mastered, frozen, is_trained] : sizes) {
    bytes.push_back(mastered.bytes - (copies_experts ? 0 : mastered.local_bytes) +
                    (options.single_rank ? 0 : frozen.bytes - frozen.local_bytes));
  }
  const auto units = static_cast<int>(sizes.size()) - 1;
  const int buffers = options.unit_buffers(units);
  return buffers == units ? std::reduce(bytes.begin(), bytes.end()) : buffer_bytes(bytes, buffers);
}

double gradient_buffer_bytes(const std::vector<UnitSize>& sizes, const ScheduleOptions& options) {
  if (options.gradient_buffers() == 0) return 0;
  std::vector<double> bytes;
  bytes.reserve(sizes.size());
  for (const auto& size : sizes) {
    const double sent = size.mastered.elements - size.mastered.local_elements;
    bytes.push_back((kFloat * (options.rounds_gradients ? size.mastered.elements : sent)) +
                    (options.packs ? kBFloat16 * sent : 0));
  }
  return buffer_bytes(bytes, options.gradient_buffers() - 1);
}

double offload_buffer_bytes(const std::vector<UnitSize>& sizes, const Job& job, Purpose purpose) {
  double longest = 0;
  for (const auto& size : sizes) longest = std::max(longest, size.mastered.part);
  return kOffloadBuffers * (1 + moments(purpose)) * job.state_width *
         std::min(longest, real(job.offload_chunk));
}

// What a rank keeps of a unit's weights on the device. FP8 is cast from a bf16 copy, unless master
// weights are at hand.
double resident_bytes(const UnitSize& size, const Job& job) {
  const auto& [mastered, frozen, is_trained] = size;
  const double sources = job.offloads ? kBFloat16 * mastered.fp8_elements / job.shard_size
                                      : job.state_width * mastered.part;
  const double compute_shard = job.offloads || job.fp8 ? mastered.part_bytes : 0;
  return sources + compute_shard + frozen.part_bytes +
         (kBFloat16 * frozen.fp8_elements / job.shard_size);
}

double frozen_elements(const Weights& weights) { return weights.total() - weights.with_masters(); }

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
  const auto sizes = unit_sizes(workload, job);
  const double before = workload.early_root.total();
  // Of the shards that do not exist yet.
  double missing = resident_bytes(sizes.back(), job);
  const double early_gone = kFloat * frozen_elements(workload.early_root);
  // The root's two parts are sharded as one.
  const double root_part =
      (frozen_elements(workload.early_root) + frozen_elements(workload.late_root)) / job.shard_size;
  double most = (kFloat * (before + workload.late_root.total())) +
                std::max(fingerprint_bytes(workload.early_root, root_part, cuda),
                         fingerprint_bytes(workload.late_root, root_part, cuda) - early_gone);
  for (auto i = workload.units.size(); i-- > 0;) {
    const auto& unit = workload.units[i];
    const double whole = (kFloat * (before + unit.total())) +
                         fingerprint_bytes(unit, frozen_elements(unit) / job.shard_size, cuda);
    most = std::max(most, whole - missing);
    missing += resident_bytes(sizes[i], job);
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
  return complete({.weights = state.weights,
                   .buffers = whole_at_start(workload, job, cluster.cuda),
                   .host = state.host},
                  {}, cluster);
}

}  // namespace

MemoryPlan state_memory(const Workload& workload, const Job& job, Purpose purpose) {
  const auto sizes = unit_sizes(workload, job);
  const auto options = schedule_options(job);
  const double elements = total_of(sizes, &ArraySize::part);
  MemoryPlan plan{.buffers = weight_buffer_bytes(sizes, options),
                  .host = job.offloads ? job.state_width * elements : 0};
  for (const auto& size : sizes) plan.weights += resident_bytes(size, job);
  if (purpose == Purpose::kInference) return plan;

  plan.gradients = trained_share(workload) * job.state_width * elements;
  (job.offloads ? plan.host : plan.optimizer) +=
      (mean_moments(workload, purpose) * plan.gradients) + (job.weight_copies * kFloat * elements);
  plan.buffers += gradient_buffer_bytes(sizes, options);
  if (job.offloads) plan.buffers += offload_buffer_bytes(sizes, job, purpose);
  return plan;
}

MemoryPlan step_memory(const Workload& workload, const Job& job, const Cluster& cluster,
                       Purpose purpose) {
  return complete(state_memory(workload, job, purpose),
                  peak_footprint(workload, job, cluster, purpose), cluster);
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
    const double in_fp32 = count_parameters(workload, &Weights::with_masters);
    plan.buffers = job.width < kFloat ? job.width * in_fp32 : 0;  // the copy in the compute dtype
    plan.weights = (kFloat * in_fp32) + (job.width * (count - in_fp32));
    plan.gradients = kFloat * count_parameters(workload, &Weights::trained);
    plan.optimizer = mean_moments(workload, purpose) * plan.gradients;
  }
  auto plain = job;
  plain.state_width = sizeof(float);
  return complete(plan, peak_footprint(workload, plain, cluster, purpose), cluster);
}

std::optional<int> fewest_recomputed(const Workload& workload, Job job, const Cluster& cluster) {
  const auto state = state_memory(workload, job, training(job));
  const auto fits = [&](const Footprint& footprint) {
    return complete(state, footprint, cluster).fits(cluster);
  };
  if (!while_building(state, workload, job, cluster).fits(cluster) ||
      !fits(update_footprint(workload, job, cluster, training(job))))
    return std::nullopt;
  for (job.recompute = 0; job.recompute <= workload.recomputable_units(); ++job.recompute) {
    if (fits(passes_footprint(workload, job, cluster, training(job)))) return job.recompute;
  }
  return std::nullopt;
}

}  // namespace tandem::detail::cost
