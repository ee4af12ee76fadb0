#include "cost/workload.h"

#include <algorithm>
#include <numeric>

#include "tandem/error.h"

namespace tandem::detail::cost {

Work Work::operator+(const Work& other) const {
  return {flops + other.flops,
          traffic + other.traffic,
          cycles + other.cycles,
          launches + other.launches,
          measured_seconds + other.measured_seconds,
          fp8_flops + other.fp8_flops,
          grouped_flops + other.grouped_flops,
          to_experts + other.to_experts,
          in_context + other.in_context,
          host_waits + other.host_waits};
}

Work Work::operator*(double factor) const {
  return {flops * factor,         traffic * factor,          cycles * factor,
          launches * factor,      measured_seconds * factor, fp8_flops * factor,
          grouped_flops * factor, to_experts * factor,       in_context * factor,
          host_waits * factor};
}

Pass Pass::then(const Pass& next) const {
  const auto later = change + next.rise;
  return {work + next.work, later.total() > rise.total() ? later : rise, change + next.change,
          work.all_to_alls() > 0 ? opening : work + next.opening};
}

double Weights::with_masters() const { return std::accumulate(counts.begin(), counts.end(), 0.0); }

double Weights::total() const {
  return std::accumulate(stored_frozen.begin(), stored_frozen.end(), with_masters());
}

double Weights::in_matrices() const {
  double sum = 0;
  for (const auto& [index, shapes] : matrices) sum += real(counts[index]);
  return sum;
}

int Workload::recomputable_units() const {
  return static_cast<int>(std::ranges::count_if(units, &Weights::is_recomputable));
}

void Job::split(std::int64_t samples, std::int64_t most) {
  micro_batch = most > 0 ? std::min(most, samples) : samples;
  micro_batches = real(samples) / real(micro_batch);
}

ScheduleOptions schedule_options(const Job& job) {
  const bool differs = job.width != job.state_width || job.fp16;
  return {.casts = differs && !job.offloads && !job.fp8,
          .weight_buffers = job.weight_buffers,
          .packs = job.packs(),
          .replicated = job.shard_size < job.ranks,
          .overlaps = job.overlaps,
          .single_rank = job.shard_size == 1,
          .offloads = job.offloads,
          .fp8 = job.fp8,
          .rounds_gradients = job.has_bf16_state()};
}

double count_parameters(const Workload& workload, double (Weights::*which)() const) {
  double count = (workload.early_root.*which)() + (workload.late_root.*which)();
  for (const auto& unit : workload.units) count += (unit.*which)();
  return count;
}

void check_parameter_count(double count) {
  if (count > kMostParameters) {
    throw Error("the model has ", count, " parameters or more; the planner takes up to ",
                kMostParameters);
  }
}

double flops_per_sample(const Model& model) {
  // In half precision, a GPU's attention passes over the masked scores.
  const auto workload = model.workload({.width = 2, .plain_layers = model.plain_layers}, true);
  const auto flops = [](const Stage& stage) {
    return (stage.training.forward.work + stage.training.backward.work).all_flops();
  };
  double sum = flops(workload.before) + flops(workload.after);
  for (const auto& call : workload.calls) sum += flops(call);
  return sum;
}

std::vector<const Passes*> passes_of_calls(const Workload& workload, const Job& job) {
  std::vector<bool> is_recomputed;
  is_recomputed.reserve(workload.units.size());
  int left = job.recompute;
  for (const auto& unit : workload.units)
    is_recomputed.push_back(unit.is_recomputable && left-- > 0);
  std::vector<const Passes*> passes;
  passes.reserve(workload.calls.size());
  for (const auto& call : workload.calls)
    passes.push_back(call.unit >= 0 && is_recomputed[call.unit] ? &call.recomputed
                                                                : &call.training);
  return passes;
}

}  // namespace tandem::detail::cost
