#include "cost/workload.h"

#include <initializer_list>
#include <numeric>

#include "schedule/layout.h"

namespace tandem::detail {

ScheduleOptions schedule_options(const Job& job) {
  return {.casts = job.width != sizeof(float),
          .weight_buffers = job.weight_buffers,
          .packs = job.packs(),
          .replicated = job.shard_size < job.ranks,
          .overlaps = job.overlaps,
          .alone = job.shard_size == 1};
}

std::vector<double> flat_lengths(const Workload& workload, int shard_size) {
  const auto length = [&](std::initializer_list<const Stage*> stages) {
    std::vector<Layout::Request> requests;
    for (const auto* stage : stages) {
      for (const auto count : stage->parameters) requests.push_back({count, sizeof(float)});
    }
    return static_cast<double>(Layout(requests, 0, shard_size).length);
  };
  std::vector<double> lengths;
  lengths.reserve(workload.units.size() + 1);
  for (const auto& unit : workload.units) lengths.push_back(length({&unit}));
  lengths.push_back(length({&workload.before, &workload.after}));
  return lengths;
}

double count_parameters(const Stage& stage) {
  return std::accumulate(stage.parameters.begin(), stage.parameters.end(), 0.0);
}

double count_parameters(const Workload& workload) {
  double count = count_parameters(workload.before) + count_parameters(workload.after);
  for (const auto& unit : workload.units) count += count_parameters(unit);
  return count;
}

}  // namespace tandem::detail
