#include "cost/update_costs.h"

#include <algorithm>
#include <cstddef>
#include <map>
#include <utility>

#include "cost/unit_sizes.h"

namespace tandem::detail::cost {
namespace {

bool updates_with_own_kernels(const Job& job, const Cluster& cluster) {
  return cluster.cuda && !job.libtorch_kernels;
}

}  // namespace

// libtorch's takes each unit apart.
Work norm_work(double elements, int units, const Job& job, const Cluster& cluster) {
  constexpr double kScalarLaunches = 40;  // for the loss, clipping and the decision to skip
  return {.traffic = job.state_width * elements,
          .launches = kScalarLaunches + (3 * (updates_with_own_kernels(job, cluster) ? 1 : units))};
}

// AdamW reads the gradient, and rewrites the weight and two moments. libtorch's also rewrites the
// gradient.
Work adamw_work(double elements, const Job& job, const Cluster& cluster) {
  constexpr double kElementsInALaunch = 320 << 16;
  const double bytes = job.state_width * elements;
  if (updates_with_own_kernels(job, cluster)) return {.traffic = 7 * bytes, .launches = 3};
  return {.traffic = 8 * bytes, .launches = elements / kElementsInALaunch};
}

// It rewrites the gradient and the moment.
Work momentum_work(double elements, const Job& job) {
  return dense_kernel(4 * job.state_width * elements);
}

// It reads the update, and rewrites the weight.
Work apply_work(double elements, const Job& job) {
  return dense_kernel(3 * job.state_width * elements);
}

std::vector<RoundLoad> muon_rounds(const Workload& workload, const Job& job) {
  std::vector<MatrixWeight> weights;
  std::vector<std::int64_t> key = {job.ranks, job.shard_size};
  for (const auto& unit : workload.units) {
    const auto layout = layout_of(unit, job);
    for (const auto& [index, matrices] : unit.matrices) {
      const auto& slot = layout.slots[index];
      weights.push_back({matrices.copies, matrices.rows, matrices.columns, slot.offset, slot.part,
                         slot.expert_size});
      key.insert(key.end(), {matrices.copies, matrices.columns, slot.offset, slot.part,
                             slot.expert_size, std::ssize(matrices.rows)});
      key.insert(key.end(), matrices.rows.begin(), matrices.rows.end());
    }
  }
  // A search asks for the same few layouts hundreds of times, and each may have 20,000 matrices.
  constexpr std::size_t kMostKept = 64;
  thread_local std::map<std::vector<std::int64_t>, std::vector<RoundLoad>> known;
  if (const auto found = known.find(key); found != known.end()) return found->second;
  if (known.size() == kMostKept) known.clear();
  return known[key] = MatrixOwners(std::move(weights), job.ranks, job.shard_size).loads();
}

// The products are in bf16 whatever the job's dtype, and are no part of the model's FLOPs.
Work round_work(const RoundLoad& round, const Job& job, const Cluster& cluster) {
  constexpr double kIterations = 5;
  const double bytes = kBFloat16 * real(round.elements);
  const double in_shards = job.state_width * real(round.elements);
  // Each of the two sums copies its addend before the product adds to it.
  const Work iteration{
      .traffic = 2 * (bytes + (kBFloat16 * real(round.gram_elements))),
      .launches = 8.0 * round.batches,
      .measured_seconds = round.iteration_flops / (cluster.flops * cluster.bf16_gain)};
  const Work normalising{.traffic = 3 * bytes, .launches = 3.0 * round.batches};
  // A cast each way, and the copies out of a message and into one.
  const Work casts{.traffic = 2 * (in_shards + bytes), .launches = 2};
  const double sent = kBFloat16 * real(std::min(round.elements, round.traffic_back));
  const Work copies{.traffic = 4 * sent, .launches = sent > 0 ? 2.0 : 0.0};
  return (iteration * kIterations) + normalising + casts + copies;
}

}  // namespace tandem::detail::cost
