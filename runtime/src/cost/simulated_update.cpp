// The simulator's optimizer step: sweeps over the shards, offloaded chunks, and Muon's rounds.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numeric>
#include <vector>

#include "cost/step_simulator.h"

namespace tandem::detail::cost {

void Simulator::update() {
  compute(norm_work(elements_, units_ + 1, job_, cluster_));
  if (job_.muon) {
    sweep(Sweep::kMomentum);
    orthogonalise();
  }
  sweep(Sweep::kWeights);
}

Work Simulator::sweep_work(double elements, double in_matrices) const {
  if (sweep_ == Sweep::kMomentum) return momentum_work(in_matrices, job_);
  const auto rest = adamw_work(elements - in_matrices, job_, cluster_);
  return in_matrices > 0 ? rest + apply_work(in_matrices, job_) : rest;
}

// A round's traffic is that of its busiest rank, without what that keeps.
void Simulator::orthogonalise() {
  const Route out(cluster_, job_.ranks, job_.shard_size, 1, Pattern::kDirect);
  const Route back(cluster_, job_.ranks, job_.ranks, 1, Pattern::kDirect);
  const auto send = [&](const Route& route, std::int64_t elements) {
    if (elements > 0) all_to_all(route, {1, kBFloat16 * real(elements) / route.sent(1)});
  };
  for (const auto& round : rounds_) {
    send(out, round.traffic_out);
    compute(round_work(round, job_, cluster_));
    send(back, round.traffic_back);
  }
}

void Simulator::sweep(Sweep kind) {
  sweep_ = kind;
  if (!job_.offloads)
    return compute(sweep_work(elements_, std::reduce(in_matrices_.begin(), in_matrices_.end())));
  std::vector<int> chunks(sizes_.size());
  for (std::size_t unit = 0; unit < sizes_.size(); ++unit) {
    if (kind == Sweep::kMomentum ? in_matrices_[unit] > 0 : sizes_[unit].is_trained)
      chunks[unit] = static_cast<int>(std::ceil(sizes_[unit].mastered.part / chunk_));
  }
  const double idle = clock(Lane::kCompute) - plan_.compute_seconds;
  schedule_.update_offloaded(chunks);
  play();
  plan_.offload_seconds += clock(Lane::kCompute) - plan_.compute_seconds - idle;
}

// Muon's moment travels in the first sweep. The weights and AdamW's two moments do in the last.
void Simulator::pass_chunk(const Operation& operation) {
  const double part = sizes_[operation.unit].mastered.part;
  const double elements = std::min(chunk_, part - (operation.chunk * chunk_));
  const double in_matrices = elements * in_matrices_[operation.unit] / part;
  const bool is_last = sweep_ == Sweep::kWeights;
  if (operation.kind == Kind::kUpdateChunk) {
    compute(sweep_work(elements, in_matrices));
    if (is_last) move(elements * (job_.state_width + job_.width));
    return;
  }
  const double bytes =
      job_.state_width * (is_last ? (3 * elements) - (2 * in_matrices) : in_matrices);
  host_clock_ += (is_last ? 3 : 1) * cluster_.launch_seconds;
  double& now = clock(operation.lane);
  now = std::max(now, host_clock_) + (bytes / cluster_.host_bandwidth);
  if (operation.kind == Kind::kUpload) plan_.uploaded += bytes;
}

}  // namespace tandem::detail::cost
