#include "cost/simulator.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <map>
#include <numeric>
#include <utility>
#include <vector>

#include "cost/unit_sizes.h"
#include "cost/update_costs.h"
#include "schedule/schedule.h"

namespace tandem::detail::cost {
namespace {

// Further micro-batches cost what the last of these does.
constexpr int kMostPlayed = 4;
// More chunks of offloaded state are played as fewer and larger ones.
constexpr double kMostChunksPlayed = 1 << 14;
// How long the device idles while the host wakes up and queues a large kernel again. Assumed.
constexpr double kLaunchesAfterAWait = 4;

// Among every `stride`th rank of a shard group. NCCL's own collectives are rings. The exchange in
// bf16 is direct, and so is the CPU's back end.
Route shard_route(const Cluster& cluster, const Job& job, int stride, bool is_packed) {
  return {cluster, job.ranks, job.shard_size / stride, stride,
          cluster.cuda && !is_packed ? Route::Pattern::kRing : Route::Pattern::kDirect};
}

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

Simulator::Simulator(const Workload& workload, const Job& job, const Cluster& cluster)
    : workload_(workload),
      job_(job),
      cluster_(cluster),
      units_(static_cast<int>(workload.units.size())),
      sizes_(unit_sizes(workload, job)),
      passes_(passes_of_calls(workload, job)),
      elements_(total_of(sizes_, &ArraySize::part)),
      chunk_(std::max(real(job.offload_chunk), std::ceil(elements_ / kMostChunksPlayed))),
      gather_(shard_route(cluster, job, 1, false)),
      reduce_(shard_route(cluster, job, 1, job.packs())),
      replicas_(cluster, job.ranks, job.ranks / job.shard_size, job.shard_size, Pattern::kRing),
      expert_gather_(shard_route(cluster, job, job.expert_size, false)),
      expert_reduce_(shard_route(cluster, job, job.expert_size, job.packs())),
      to_experts_(cluster, job.ranks, job.expert_size, 1, Pattern::kDirect),
      in_context_(cluster, job.ranks, job.context_size, 1, Pattern::kDirect),
      in_matrices_(sizes_.size()),
      rounds_(job.muon ? muon_rounds(workload, job) : std::vector<RoundLoad>()),
      schedule_(units_, schedule_options(job)) {
  for (int unit = 0; unit < units_; ++unit) {
    const auto& weights = workload.units[unit];
    if (job.muon) in_matrices_[unit] = part_of(weights.in_matrices());
    if (weights.trained() == 0 && weights.total() > 0) {
      schedule_.set_trained(unit, Trained::kNone);
    } else if (weights.frozen > 0) {
      schedule_.set_trained(unit, Trained::kSome);
    }
  }
  if (sizes_.back().mastered.elements == 0 && sizes_.back().frozen.bytes > 0)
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
  play();
  const double before_update = clock(Lane::kCompute);
  update();
  plan_.update_seconds = clock(Lane::kCompute) - before_update;
  schedule_.end_step();
  schedule_.weights_changed();
  play();
  plan_.seconds = clock(Lane::kCompute) - start;
  return plan_;
}

void Simulator::micro_batch(double share) {
  run(workload_.before.training.forward, share);
  std::vector<int> gates;
  for (std::size_t i = 0; i < passes_.size(); ++i) {
    const auto& call = workload_.calls[i];
    if (call.unit >= 0) schedule_.begin_call(call.unit, true);
    play();
    run(passes_[i]->forward, share);
    schedule_.end_call();
    play();
    if (call.has_gate()) gates.push_back(call.unit);
  }
  run(workload_.after.training.forward, share);

  schedule_.begin_backward({gates.rbegin(), gates.rend()}, true);
  play();
  run(workload_.after.training.backward, share);
  for (auto i = passes_.size(); i-- > 0;) {
    const auto& call = workload_.calls[i];
    if (call.has_gate()) schedule_.next_gate(call.unit);
    play();
    run(passes_[i]->backward, share);
  }
  run(workload_.before.training.backward, share);
  schedule_.end_backward();
  play();
}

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

// The first all-to-all waits for all that was queued on its lane. From then on the two lanes take
// turns, so the order of the rest does not matter.
void Simulator::run(const Pass& pass, double share) {
  const auto& work = pass.work;
  if (work.all_to_alls() == 0) return compute(work, share);
  compute(pass.opening, share);
  double& now = clock(Lane::kCompute);
  now = std::max(now, clock(Lane::kCommunication));
  all_to_all(to_experts_, {work.to_experts.calls, share * work.to_experts.bytes});
  all_to_all(in_context_, {work.in_context.calls, share * work.in_context.bytes});
  compute(work + (pass.opening * -1), share);
  clock(Lane::kCommunication) = now;
}

void Simulator::all_to_all(const Route& route, const AllToAlls& calls) {
  if (calls.calls == 0) return;
  const double seconds = calls.calls * route.seconds(calls.bytes / calls.calls);
  host_clock_ += calls.calls * cluster_.launch_seconds;
  clock(Lane::kCompute) += seconds;
  plan_.communication_seconds += seconds;
  plan_.all_to_all_seconds += seconds;
  plan_.all_to_all += route.sent(calls.bytes);
  plan_.sent_by_node += route.sent_by_node(calls.bytes);
}

// A short micro-batch has less to compute, but as many launches. After a wait, the host is no
// longer ahead of the device.
void Simulator::compute(const Work& work, double share) {
  const double flops = work.flops + (work.fp8_flops / cluster_.fp8_gain) +
                       (work.grouped_flops / cluster_.grouped_gain);
  const double busy = (flops / cluster_.flops) + (work.traffic / cluster_.memory_bandwidth) +
                      (work.cycles * cluster_.cycle_seconds) + work.measured_seconds;
  double& now = clock(Lane::kCompute);
  if (work.host_waits > 0) host_clock_ = std::max(host_clock_, now);
  host_clock_ += work.launches * cluster_.launch_seconds;
  const double idle = (work.launches * cluster_.gap_seconds) +
                      (work.host_waits * kLaunchesAfterAWait * cluster_.launch_seconds);
  const double seconds = std::max((share * busy) + idle, host_clock_ - now);
  now += seconds;
  plan_.compute_seconds += seconds;
  plan_.flops += share * work.all_flops();
}

void Simulator::communicate(const Route& route, double bytes, double StepPlan::* total) {
  host_clock_ += cluster_.launch_seconds;
  clock(Lane::kCommunication) += route.seconds(bytes);
  plan_.communication_seconds += route.seconds(bytes);
  plan_.*total += route.sent(bytes);
  plan_.sent_by_node += route.sent_by_node(bytes);
}

// FP8 matrices take a collective of their own, as do experts that are shared out. So do frozen
// weights, unless the buffer still holds them.
void Simulator::gather(const Operation& operation) {
  const auto gather_array = [&](const ArraySize& array) {
    for (const double bytes :
         {array.fp8_elements, array.bytes - array.fp8_elements - array.expert_bytes}) {
      if (bytes > 0) communicate(gather_, bytes, &StepPlan::gathered);
    }
    if (array.expert_bytes > array.local_bytes)
      communicate(expert_gather_, array.expert_bytes, &StepPlan::gathered);
  };
  gather_array(sizes_[operation.unit].mastered);
  if (!operation.keeps_frozen) gather_array(sizes_[operation.unit].frozen);
}

void Simulator::reduce(const ArraySize& size) {
  const double width = job_.packs() ? kBFloat16 : kFloat;
  communicate(reduce_, (size.elements - size.expert_elements) * width, &StepPlan::reduced);
  if (size.expert_elements > size.local_elements)
    communicate(expert_reduce_, size.expert_elements * width, &StepPlan::reduced);
}

// Backward writes the gradients of local experts into the shard itself, unless that is bf16.
void Simulator::store(const ArraySize& size, bool adds) {
  const double local = job_.has_bf16_state() ? size.local_elements : 0;
  const double part = size.part - size.local_elements;
  const double read =
      job_.packs() ? (size.elements - size.local_elements) * kBFloat16 : part * kFloat;
  move(read + (local * kFloat) + ((adds ? 2 : 1) * (part + local) * job_.state_width));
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

void Simulator::scan_fp8(double width) {
  const double read = job_.offloads ? kBFloat16 : job_.state_width;
  move(part_of(total_of(sizes_, &ArraySize::fp8_elements)) * (read + width));
}

void Simulator::play() {
  for (const auto& operation : schedule_.take()) play(operation);
}

void Simulator::play(const Operation& operation) {
  const auto size = operation.unit >= 0 ? sizes_[operation.unit].mastered : ArraySize();
  const double part = size.part;
  const double state = job_.state_width;
  double& now = clock(operation.lane);
  switch (operation.kind) {
    case Kind::kCast:
      move(size.part_bytes +
           (schedule_.options().has_compute_shards() ? size.part_bytes : part * state));
      break;
    case Kind::kGather: gather(operation); break;
    case Kind::kPack: move((size.elements - size.local_elements) * (kFloat + kBFloat16)); break;
    case Kind::kReduce:
    case Kind::kReduceToShard: reduce(size); break;
    case Kind::kStore:
    case Kind::kAccumulate: store(size, operation.kind == Kind::kAccumulate); break;
    case Kind::kSumReplicas:  // an all-reduce goes round twice
      for (int round = 0; round < 2; ++round)
        communicate(replicas_, part * kFloat, &StepPlan::summed);
      break;
    case Kind::kWiden:
    case Kind::kRoundSum: move(part * (kFloat + state)); break;
    case Kind::kUpload:
    case Kind::kUpdateChunk:
    case Kind::kDownload: pass_chunk(operation); break;
    case Kind::kRefresh: move((part - part_of(size.fp8_elements)) * (state + job_.width)); break;
    case Kind::kFindMaxima: scan_fp8(0); break;
    case Kind::kShareMaxima:  // a few floats for each unit, so only the latency counts
      for (int round = 0; round < 2; ++round) communicate(gather_, 0, &StepPlan::gathered);
      break;
    case Kind::kQuantize: scan_fp8(1); break;
    case Kind::kHostWait:
      host_clock_ = std::max(host_clock_, events_[{operation.signal, operation.buffer}]);
      for (auto& each : clocks_)
        each = std::max(each, events_[{operation.signal, operation.buffer}]);
      break;
    case Kind::kRecord: events_[{operation.signal, operation.buffer}] = now; break;
    case Kind::kWait: now = std::max(now, events_[{operation.signal, operation.buffer}]); break;
    case Kind::kUpdate:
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
  for (const auto figure :
       {&StepPlan::seconds, &StepPlan::compute_seconds, &StepPlan::communication_seconds,
        &StepPlan::flops, &StepPlan::gathered, &StepPlan::reduced, &StepPlan::summed,
        &StepPlan::sent_by_node, &StepPlan::all_to_all, &StepPlan::all_to_all_seconds}) {
    plan.*figure += left_out * (longer.*figure - plan.*figure);
  }
  return plan;
}

}  // namespace tandem::detail::cost
