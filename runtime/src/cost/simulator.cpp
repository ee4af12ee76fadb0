#include "cost/simulator.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numeric>
#include <ranges>
#include <utility>

#include "schedule/schedule.h"

namespace tandem::detail::cost {
namespace {

constexpr double kBFloat16 = 2;
// Further micro-batches cost what the last of these does.
constexpr int kMostPlayed = 4;

// The gradients' norm and AdamW, on shards of `elements` in all. The norm reads the gradient, and
// AdamW reads it and rewrites the weight and two moments.
Work update_work(double elements, int units, bool has_own_kernels) {
  constexpr double kScalarLaunches = 40;  // for the loss, clipping and the decision to skip
  if (has_own_kernels) return {.traffic = 8 * kFloat * elements, .launches = kScalarLaunches + 6};
  // libtorch's also rewrites the gradient. Its norm takes each unit apart.
  constexpr double kElementsInALaunch = 320 << 16;
  return {.traffic = 9 * kFloat * elements,
          .launches = kScalarLaunches + (3 * units) + (elements / kElementsInALaunch)};
}

class Simulator {
 public:
  Simulator(const Workload& workload, const Job& job, const Cluster& cluster);

  /// Plays a step and returns what it cost.
  StepPlan step(double micro_batches);

 private:
  using Kind = Operation::Kind;
  using Pattern = Route::Pattern;

  void micro_batch(double share);
  void compute(const Work& work, double share = 1);
  void move(double bytes) { compute(dense_kernel(bytes)); }
  void communicate(const Route& route, double bytes, double StepPlan::* total);
  void gather(const Operation& operation);
  /// Plays what the schedule has decided.
  void play();
  void play(const Operation& operation);
  double& clock(Lane lane) { return clocks_[static_cast<int>(lane)]; }

  const Workload& workload_;
  const Job& job_;
  const Cluster& cluster_;
  int units_;
  std::vector<double> lengths_;
  std::vector<double> frozen_lengths_;
  Route gather_;
  Route reduce_;
  Route replicas_;
  Schedule schedule_;
  std::array<double, 2> clocks_{};
  /// When the host has queued all so far. It never waits for the device.
  double host_clock_ = 0;
  std::map<std::pair<Signal, int>, double> events_;
  StepPlan plan_;
};

// NCCL's own collectives are rings. The exchange in bf16 is direct, and so is the CPU's back end.
Simulator::Simulator(const Workload& workload, const Job& job, const Cluster& cluster)
    : workload_(workload),
      job_(job),
      cluster_(cluster),
      units_(static_cast<int>(workload.units.size())),
      lengths_(flat_lengths(workload, job.shard_size)),
      frozen_lengths_(flat_lengths(workload, job.shard_size, &Weights::stored_frozen)),
      gather_(cluster, job.ranks, job.shard_size, 1,
              cluster.cuda ? Pattern::kRing : Pattern::kDirect),
      reduce_(cluster, job.ranks, job.shard_size, 1,
              cluster.cuda && !job.packs() ? Pattern::kRing : Pattern::kDirect),
      replicas_(cluster, job.ranks, job.ranks / job.shard_size, job.shard_size, Pattern::kRing),
      schedule_(units_, schedule_options(job)) {
  for (int unit = 0; unit < units_; ++unit) {
    const auto& weights = workload.units[unit];
    if (weights.trained() == 0 && weights.total() > 0) {
      schedule_.set_trained(unit, Trained::kNone);
    } else if (weights.frozen > 0) {
      schedule_.set_trained(unit, Trained::kSome);
    }
  }
  if (lengths_.back() == 0 && frozen_lengths_.back() > 0)
    schedule_.set_trained(schedule_.root(), Trained::kNone);
  schedule_.weights_changed();
  play();
}

StepPlan Simulator::step(double micro_batches) {
  plan_ = {};
  const double start = clock(Lane::kCompute);
  for (int done = 0; done < micro_batches; ++done) micro_batch(std::min(micro_batches - done, 1.0));
  schedule_.reduce_root();
  schedule_.drain();
  schedule_.sum_replicas();
  schedule_.drain();
  schedule_.end_step();
  schedule_.weights_changed();
  play();
  plan_.seconds = clock(Lane::kCompute) - start;
  return plan_;
}

void Simulator::micro_batch(double share) {
  compute(workload_.before.training.forward.work, share);
  std::vector<int> gates;
  for (const auto& call : workload_.calls) {
    if (call.unit >= 0) schedule_.begin_call(call.unit, true);
    play();
    compute(passes_of(call, job_).forward.work, share);
    schedule_.end_call();
    play();
    if (call.has_gate()) gates.push_back(call.unit);
  }
  compute(workload_.after.training.forward.work, share);

  schedule_.begin_backward({gates.rbegin(), gates.rend()}, true);
  play();
  compute(workload_.after.training.backward.work, share);
  for (const auto& call : std::views::reverse(workload_.calls)) {
    if (call.has_gate()) schedule_.next_gate(call.unit);
    play();
    compute(passes_of(call, job_).backward.work, share);
  }
  compute(workload_.before.training.backward.work, share);
  schedule_.end_backward();
  play();
}

// A short micro-batch has less to compute, but as many launches.
void Simulator::compute(const Work& work, double share) {
  const double busy = (work.flops / cluster_.flops) + (work.traffic / cluster_.memory_bandwidth) +
                      (work.cycles * cluster_.cycle_seconds) + work.measured_seconds;
  double& now = clock(Lane::kCompute);
  host_clock_ += work.launches * cluster_.launch_seconds;
  const double seconds =
      std::max((share * busy) + (work.launches * cluster_.gap_seconds), host_clock_ - now);
  now += seconds;
  plan_.compute_seconds += seconds;
  plan_.flops += share * work.flops;
}

void Simulator::communicate(const Route& route, double bytes, double StepPlan::* total) {
  host_clock_ += cluster_.launch_seconds;
  clock(Lane::kCommunication) += route.seconds(bytes);
  plan_.communication_seconds += route.seconds(bytes);
  plan_.*total += route.sent(bytes);
  plan_.sent_by_node += route.sent_by_node(bytes);
}

// Frozen weights take a collective of their own, unless the buffer still holds them.
void Simulator::gather(const Operation& operation) {
  const double frozen = frozen_lengths_[operation.unit];
  if (const double others = lengths_[operation.unit]; others > 0 || frozen == 0)
    communicate(gather_, others * job_.width, &StepPlan::gathered);
  if (frozen > 0 && !operation.keeps_frozen)
    communicate(gather_, frozen * job_.width, &StepPlan::gathered);
}

void Simulator::play() {
  for (const auto& operation : schedule_.take()) play(operation);
}

void Simulator::play(const Operation& operation) {
  const double whole = operation.unit >= 0 ? lengths_[operation.unit]
                                           : std::reduce(lengths_.begin(), lengths_.end());
  const double part = whole / job_.shard_size;
  double& now = clock(operation.lane);
  switch (operation.kind) {
    case Kind::kCast: move(part * (kFloat + job_.width)); break;
    case Kind::kGather: gather(operation); break;
    case Kind::kPack: move(whole * (kFloat + kBFloat16)); break;
    case Kind::kReduce:
    case Kind::kReduceToShard:
      communicate(reduce_, whole * (job_.packs() ? kBFloat16 : kFloat), &StepPlan::reduced);
      break;
    case Kind::kStore:
    case Kind::kAccumulate:
      move(job_.packs() ? (whole * kBFloat16) + (2 * part * kFloat) : 3 * part * kFloat);
      break;
    case Kind::kSumReplicas:  // an all-reduce goes round twice
      for (int round = 0; round < 2; ++round)
        communicate(replicas_, part * kFloat, &StepPlan::summed);
      break;
    case Kind::kUpdate:
      compute(update_work(part, units_ + 1, cluster_.cuda && !job_.libtorch_kernels));
      break;
    case Kind::kRecord: events_[{operation.signal, operation.buffer}] = now; break;
    case Kind::kWait: now = std::max(now, events_[{operation.signal, operation.buffer}]); break;
    case Kind::kBind:
    case Kind::kUnbind:
    case Kind::kOpen:
    case Kind::kClose: break;
  }
}

}  // namespace

StepPlan simulate_step(const Workload& workload, const Job& job, const Cluster& cluster) {
  Simulator simulator(workload, job, cluster);
  const double passes = job.by_layer ? 1 : job.micro_batches;
  const double left_out = std::max(std::ceil(passes) - kMostPlayed, 0.0);
  const double played = passes - left_out;
  simulator.step(played);  // the schedule learns the order of the calls
  StepPlan plan = simulator.step(played);
  if (left_out == 0) return plan;

  const StepPlan longer = simulator.step(played + 1);
  for (const auto figure : {&StepPlan::seconds, &StepPlan::compute_seconds,
                            &StepPlan::communication_seconds, &StepPlan::flops, &StepPlan::gathered,
                            &StepPlan::reduced, &StepPlan::summed, &StepPlan::sent_by_node}) {
    plan.*figure += left_out * (longer.*figure - plan.*figure);
  }
  return plan;
}

}  // namespace tandem::detail::cost
