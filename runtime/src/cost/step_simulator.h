#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "cost/simulator.h"
#include "cost/unit_sizes.h"
#include "cost/update_costs.h"
#include "schedule/schedule.h"

namespace tandem::detail::cost {

/// The state of `simulate_step`. simulator.cpp plays the passes, and simulated_update.cpp the
/// update.
class Simulator {
 public:
  Simulator(const Workload& workload, const Job& job, const Cluster& cluster);

  /// Plays a step and returns what it cost.
  StepPlan step(double micro_batches);

 private:
  using Kind = Operation::Kind;
  using Pattern = Route::Pattern;
  /// Only Muon has the first.
  enum class Sweep : std::uint8_t { kMomentum, kWeights };

  void micro_batch(double share);
  void update();
  /// One pass over all shards, on the device or through the offload buffers.
  void sweep(Sweep kind);
  /// The current sweep's work on so many elements, of which `in_matrices` are Muon's.
  Work sweep_work(double elements, double in_matrices) const;
  void orthogonalise();
  void run(const Pass& pass, double share);
  void all_to_all(const Route& route, const AllToAlls& calls);
  void compute(const Work& work, double share = 1);
  void move(double bytes) { compute(dense_kernel(bytes)); }
  void communicate(const Route& route, double bytes, double StepPlan::* total);
  void gather(const Operation& operation);
  void reduce(const ArraySize& size);
  void store(const ArraySize& size, bool adds);
  /// Plays an upload, a download, or the update between them.
  void pass_chunk(const Operation& operation);
  /// Plays a pass over this rank's parts of all FP8 matrices, which writes `width` bytes for each
  /// element.
  void scan_fp8(double width);
  double part_of(double whole) const { return whole / job_.shard_size; }
  /// Plays what the schedule has decided.
  void play();
  void play(const Operation& operation);
  double& clock(Lane lane) { return clocks_[static_cast<int>(lane)]; }

  const Workload& workload_;
  const Job& job_;
  const Cluster& cluster_;
  int units_;
  std::vector<UnitSize> sizes_;
  std::vector<const Passes*> passes_;
  /// The elements of all this rank's shards, and of a chunk of offloaded state.
  double elements_;
  double chunk_;
  Route gather_;
  Route reduce_;
  Route replicas_;
  /// Among the ranks of a shard group that have the same experts.
  Route expert_gather_;
  Route expert_reduce_;
  Route to_experts_;
  Route in_context_;
  /// The part of each unit's shard that is Muon's, and its rounds.
  std::vector<double> in_matrices_;
  std::vector<RoundLoad> rounds_;
  Sweep sweep_ = Sweep::kWeights;
  Schedule schedule_;
  std::array<double, kLanes> clocks_{};
  /// When the host has queued all so far. It waits for the device only for offloaded state.
  double host_clock_ = 0;
  std::map<std::pair<Signal, int>, double> events_;
  StepPlan plan_;
};

}  // namespace tandem::detail::cost
