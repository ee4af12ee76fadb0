#include "cost/simulator.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <map>
#include <utility>
#include <vector>

#include "cost/unit_sizes.h"
#include "schedule/schedule.h"

namespace tandem::detail::cost {
namespace {

// Further micro-batches cost what the last of these does.
constexpr int kMostPlayed = 4;
// More chunks of offloaded state are played as fewer and larger ones.
constexpr double kMostChunksPlayed = 1 << 14;
// A master weight and AdamW's two moments.
constexpr int kStateTensors = 3;

bool has_own_kernels(const Job& job, const Cluster& cluster) {
  return cluster.cuda && !job.libtorch_kernels;
}

// The gradients' norm, on shards of `elements` in all. libtorch's takes each unit apart.
Work norm_work(double elements, int units, const Job& job, const Cluster& cluster) {
  constexpr double kScalarLaunches = 40;  // for the loss, clipping and the decision to skip
  return {.traffic = job.state_width * elements,
          .launches = kScalarLaunches + (3 * (has_own_kernels(job, cluster) ? 1 : units))};
}

// AdamW reads the gradient, and rewrites the weight and two moments. libtorch's also rewrites the
// gradient.
Work adamw_work(double elements, const Job& job, const Cluster& cluster) {
  constexpr double kElementsInALaunch = 320 << 16;
  const double bytes = job.state_width * elements;
  if (has_own_kernels(job, cluster)) return {.traffic = 7 * bytes, .launches = 3};
  return {.traffic = 8 * bytes, .launches = elements / kElementsInALaunch};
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
  void update();
  void compute(const Work& work, double share = 1);
  void move(double bytes) { compute(dense_kernel(bytes)); }
  void communicate(const Route& route, double bytes, double StepPlan::* total);
  void gather(const Operation& operation);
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
  Schedule schedule_;
  std::array<double, kLanes> clocks_{};
  /// When the host has queued all so far. It waits for the device only for offloaded state.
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
      sizes_(unit_sizes(workload, job)),
      passes_(passes_of_calls(workload, job)),
      elements_(part_of(total_of(sizes_, &ArraySize::elements))),
      chunk_(std::max(real(job.offload_chunk), std::ceil(elements_ / kMostChunksPlayed))),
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
  update();
  schedule_.end_step();
  schedule_.weights_changed();
  play();
  plan_.seconds = clock(Lane::kCompute) - start;
  return plan_;
}

void Simulator::micro_batch(double share) {
  compute(workload_.before.training.forward.work, share);
  std::vector<int> gates;
  for (std::size_t i = 0; i < passes_.size(); ++i) {
    const auto& call = workload_.calls[i];
    if (call.unit >= 0) schedule_.begin_call(call.unit, true);
    play();
    compute(passes_[i]->forward.work, share);
    schedule_.end_call();
    play();
    if (call.has_gate()) gates.push_back(call.unit);
  }
  compute(workload_.after.training.forward.work, share);

  schedule_.begin_backward({gates.rbegin(), gates.rend()}, true);
  play();
  compute(workload_.after.training.backward.work, share);
  for (auto i = passes_.size(); i-- > 0;) {
    const auto& call = workload_.calls[i];
    if (call.has_gate()) schedule_.next_gate(call.unit);
    play();
    compute(passes_[i]->backward.work, share);
  }
  compute(workload_.before.training.backward.work, share);
  schedule_.end_backward();
  play();
}

void Simulator::update() {
  compute(norm_work(elements_, units_ + 1, job_, cluster_));
  if (!job_.offloads) return compute(adamw_work(elements_, job_, cluster_));
  std::vector<int> chunks;
  chunks.reserve(sizes_.size());
  for (const auto& size : sizes_)
    chunks.push_back(size.is_trained
                         ? static_cast<int>(std::ceil(part_of(size.mastered.elements) / chunk_))
                         : 0);
  const double idle = clock(Lane::kCompute) - plan_.compute_seconds;
  schedule_.update_offloaded(chunks);
  play();
  plan_.offload_seconds += clock(Lane::kCompute) - plan_.compute_seconds - idle;
}

// A short micro-batch has less to compute, but as many launches.
void Simulator::compute(const Work& work, double share) {
  const double busy = ((work.flops + (work.fp8_flops / cluster_.fp8_gain)) / cluster_.flops) +
                      (work.traffic / cluster_.memory_bandwidth) +
                      (work.cycles * cluster_.cycle_seconds) + work.measured_seconds;
  double& now = clock(Lane::kCompute);
  host_clock_ += work.launches * cluster_.launch_seconds;
  const double seconds =
      std::max((share * busy) + (work.launches * cluster_.gap_seconds), host_clock_ - now);
  now += seconds;
  plan_.compute_seconds += seconds;
  plan_.flops += share * (work.flops + work.fp8_flops);
}

void Simulator::communicate(const Route& route, double bytes, double StepPlan::* total) {
  host_clock_ += cluster_.launch_seconds;
  clock(Lane::kCommunication) += route.seconds(bytes);
  plan_.communication_seconds += route.seconds(bytes);
  plan_.*total += route.sent(bytes);
  plan_.sent_by_node += route.sent_by_node(bytes);
}

// FP8 matrices take a collective of their own. So do frozen weights, unless the buffer still holds
// them.
void Simulator::gather(const Operation& operation) {
  const auto gather_array = [&](const ArraySize& array) {
    for (const double bytes : {array.fp8_elements, array.bytes - array.fp8_elements}) {
      if (bytes > 0) communicate(gather_, bytes, &StepPlan::gathered);
    }
  };
  gather_array(sizes_[operation.unit].mastered);
  if (!operation.keeps_frozen) gather_array(sizes_[operation.unit].frozen);
}

void Simulator::pass_chunk(const Operation& operation) {
  const double elements = std::min(
      chunk_, part_of(sizes_[operation.unit].mastered.elements) - (operation.chunk * chunk_));
  if (operation.kind == Kind::kUpdateChunk) {
    compute(adamw_work(elements, job_, cluster_));
    return move(elements * (job_.state_width + job_.width));
  }
  const double bytes = kStateTensors * job_.state_width * elements;
  host_clock_ += kStateTensors * cluster_.launch_seconds;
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
  const double whole = size.elements;
  const double part = part_of(whole);
  const double state = job_.state_width;
  double& now = clock(operation.lane);
  switch (operation.kind) {
    case Kind::kCast:
      move(part_of(size.bytes +
                   (schedule_.options().has_compute_shards() ? size.bytes : whole * state)));
      break;
    case Kind::kGather: gather(operation); break;
    case Kind::kPack: move(whole * (kFloat + kBFloat16)); break;
    case Kind::kReduce:
    case Kind::kReduceToShard:
      communicate(reduce_, whole * (job_.packs() ? kBFloat16 : kFloat), &StepPlan::reduced);
      break;
    case Kind::kStore:
    case Kind::kAccumulate:
      move((job_.packs() ? whole * kBFloat16 : part * kFloat) +
           ((operation.kind == Kind::kStore ? 1 : 2) * part * state));
      break;
    case Kind::kSumReplicas:  // an all-reduce goes round twice
      for (int round = 0; round < 2; ++round)
        communicate(replicas_, part * kFloat, &StepPlan::summed);
      break;
    case Kind::kWiden:
    case Kind::kRoundSum: move(part * (kFloat + state)); break;
    case Kind::kUpload:
    case Kind::kUpdateChunk:
    case Kind::kDownload: pass_chunk(operation); break;
    case Kind::kRefresh: move(part_of(whole - size.fp8_elements) * (state + job_.width)); break;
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
  for (const auto figure : {&StepPlan::seconds, &StepPlan::compute_seconds,
                            &StepPlan::communication_seconds, &StepPlan::flops, &StepPlan::gathered,
                            &StepPlan::reduced, &StepPlan::summed, &StepPlan::sent_by_node}) {
    plan.*figure += left_out * (longer.*figure - plan.*figure);
  }
  return plan;
}

}  // namespace tandem::detail::cost
