#include "cost/simulator.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <vector>

#include "cost/step_simulator.h"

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

}  // namespace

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
