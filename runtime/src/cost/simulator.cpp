#include "cost/simulator.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numeric>
#include <utility>

#include "schedule/schedule.h"

namespace tandem::detail {
namespace {

constexpr double kFloat = 4;
constexpr double kBFloat16 = 2;
// The norm reads the gradient; AdamW reads and writes it, the weight and two moments.
constexpr double kUpdateBytes = 9 * kFloat;
// Further micro-batches cost what the last of these does.
constexpr int kMostPlayed = 4;

class Simulator {
 public:
  Simulator(const Workload& workload, const Job& job, const Cluster& cluster);

  /// Plays a step and returns what it cost.
  StepPlan step(double micro_batches);

 private:
  using Kind = Operation::Kind;
  using Pattern = Route::Pattern;

  void micro_batch(double share);
  void compute(const Pass& pass, double share);
  void move(double bytes) { compute({.traffic = bytes}, 1); }
  void communicate(const Route& route, double bytes, double StepPlan::* total);
  /// Plays what the schedule has decided.
  void play();
  void play(const Operation& operation);
  double& clock(Lane lane) { return clocks_[static_cast<int>(lane)]; }

  const Workload& workload_;
  const Job& job_;
  const Cluster& cluster_;
  int units_;
  std::vector<double> lengths_;
  Route gather_;
  Route reduce_;
  Route replicas_;
  Schedule schedule_;
  std::array<double, 2> clocks_{};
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
      gather_(cluster, job.ranks, job.shard_size, 1,
              cluster.cuda ? Pattern::kRing : Pattern::kDirect),
      reduce_(cluster, job.ranks, job.shard_size, 1,
              cluster.cuda && !job.packs() ? Pattern::kRing : Pattern::kDirect),
      replicas_(cluster, job.ranks, job.ranks / job.shard_size, job.shard_size, Pattern::kRing),
      schedule_(units_, schedule_options(job)) {
  schedule_.weights_changed();
  play();
}

StepPlan Simulator::step(double micro_batches) {
  plan_ = {};
  const double start = clock(Lane::kCompute);
  for (int done = 0; done < micro_batches; ++done)
    micro_batch(job_.by_layer ? job_.micro_batches : std::min(micro_batches - done, 1.0));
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
  compute(workload_.before.training.forward, share);
  for (int unit = 0; unit < units_; ++unit) {
    schedule_.begin_call(unit, true);
    play();
    compute(passes_of(workload_, job_, unit).forward, share);
    schedule_.end_call();
    play();
  }
  compute(workload_.after.training.forward, share);

  std::vector<int> gates(units_);
  std::iota(gates.rbegin(), gates.rend(), 0);
  schedule_.begin_backward(gates, true);
  play();
  const auto backward = [&](const Stage& stage, const Pass& pass) {
    compute(pass, share);
    if (workload_.copies_gradients)
      move(std::ceil(share) * count_parameters(stage) * (job_.width + kFloat));
  };
  backward(workload_.after, workload_.after.training.backward);
  for (const int unit : gates) {
    schedule_.next_gate(unit);
    play();
    backward(workload_.units[unit], passes_of(workload_, job_, unit).backward);
  }
  backward(workload_.before, workload_.before.training.backward);
  schedule_.end_backward();
  play();
}

void Simulator::compute(const Pass& pass, double share) {
  const double seconds =
      share * ((pass.flops / cluster_.flops) + (pass.traffic / cluster_.memory_bandwidth));
  clock(Lane::kCompute) += seconds;
  plan_.compute_seconds += seconds;
  plan_.flops += share * pass.flops;
}

void Simulator::communicate(const Route& route, double bytes, double StepPlan::* total) {
  clock(Lane::kCommunication) += route.seconds(bytes);
  plan_.communication_seconds += route.seconds(bytes);
  plan_.*total += route.sent(bytes);
  plan_.sent_by_node += route.sent_by_node(bytes);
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
    case Kind::kGather: communicate(gather_, whole * job_.width, &StepPlan::gathered); break;
    case Kind::kPack: move(whole * (kFloat + kBFloat16)); break;
    case Kind::kReduce:
    case Kind::kReduceHome:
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
    case Kind::kUpdate: move(part * kUpdateBytes); break;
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

}  // namespace tandem::detail
