#include "cost/workload.h"

#include <algorithm>
#include <initializer_list>
#include <numeric>

#include "schedule/layout.h"
#include "tandem/error.h"

namespace tandem::detail::cost {

Work Work::operator+(const Work& other) const {
  return {flops + other.flops, traffic + other.traffic, cycles + other.cycles,
          launches + other.launches, measured_seconds + other.measured_seconds};
}

Work Work::operator*(double factor) const {
  return {flops * factor, traffic * factor, cycles * factor, launches * factor,
          measured_seconds * factor};
}

Pass Pass::then(const Pass& next) const {
  const auto later = change + next.rise;
  return {work + next.work, later.total() > rise.total() ? later : rise, change + next.change};
}

double Weights::in_fp32() const { return std::accumulate(counts.begin(), counts.end(), 0.0); }

double Weights::total() const {
  return std::accumulate(stored_frozen.begin(), stored_frozen.end(), in_fp32());
}

void Job::split(std::int64_t samples, std::int64_t most) {
  micro_batch = most > 0 ? std::min(most, samples) : samples;
  micro_batches = real(samples) / real(micro_batch);
}

ScheduleOptions schedule_options(const Job& job) {
  return {.casts = job.width != sizeof(float),
          .weight_buffers = job.weight_buffers,
          .packs = job.packs(),
          .replicated = job.shard_size < job.ranks,
          .overlaps = job.overlaps,
          .single_rank = job.shard_size == 1};
}

std::vector<double> flat_lengths(const Workload& workload, int shard_size,
                                 std::vector<std::int64_t> Weights::* parameters) {
  const auto length = [&](std::initializer_list<const Weights*> parts) {
    std::vector<Layout::Request> requests;
    for (const auto* part : parts) {
      for (const auto count : part->*parameters) requests.push_back({count, sizeof(float)});
    }
    return real(Layout(requests, 0, shard_size).length);
  };
  std::vector<double> lengths;
  lengths.reserve(workload.units.size() + 1);
  for (const auto& unit : workload.units) lengths.push_back(length({&unit}));
  lengths.push_back(length({&workload.early_root, &workload.late_root}));
  return lengths;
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
    return stage.training.forward.work.flops + stage.training.backward.work.flops;
  };
  double sum = flops(workload.before) + flops(workload.after);
  for (const auto& call : workload.calls) sum += flops(call);
  return sum;
}

}  // namespace tandem::detail::cost
