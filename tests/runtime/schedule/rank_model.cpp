#include "runtime/schedule/rank_model.h"

#include <algorithm>

namespace tandem::test {

RankModel::RankModel(const JobModel& job, int rank)
    : job_(job),
      rank_(rank),
      sharding_(rank, job.ranks, job.shard_size, job.expert_size),
      schedule_(static_cast<int>(job.units.size()) - 1, job.options) {
  schedule_.weights_changed(true);
  execute();
}

void RankModel::call(int unit, bool recomputed, bool votes) {
  schedule_.begin_call(unit, true);
  execute();
  const auto before = launches_.size();
  for (const auto group : job_.units[unit].all_to_alls) launch(kAllToAll, unit, group);
  if (votes && launches_.size() > before) launch("the vote", unit, {}, Launch::kHost);
  schedule_.end_call();
  execute();
  calls_.emplace_back(unit, recomputed);
}

void RankModel::backward() {
  std::ranges::reverse(calls_);
  std::vector<int> gates(calls_.size());
  std::ranges::transform(calls_, gates.begin(), &std::pair<int, bool>::first);
  schedule_.begin_backward(gates, true);
  for (const auto& [unit, recomputed] : std::exchange(calls_, {})) {
    schedule_.next_gate(unit);
    execute();
    const auto& groups = job_.units[unit].all_to_alls;
    for (std::size_t i = 0; recomputed && i < groups.size(); ++i)
      launch(kAllToAll, unit, groups[i]);
    for (auto i = groups.size(); i > 0; --i) launch(kAllToAll, unit, groups[i - 1]);
  }
  schedule_.end_backward();
  execute();
}

void RankModel::step() {
  schedule_.reduce_root();
  execute();
  launch("the used parameters", -1, {}, Launch::kHost);
  schedule_.drain();
  schedule_.sum_replicas();
  execute();
  launch("ncclAllReduce", -1, {});  // the norm
  if (job_.options.offloads) schedule_.update_offloaded(std::vector(job_.units.size(), rank_ % 3));
  schedule_.end_step();
  schedule_.weights_changed();
  execute();
}

void RankModel::execute() {
  using Kind = detail::Operation::Kind;
  for (const auto& operation : schedule_.take()) {
    operations_.push_back(operation);
    const int unit = operation.unit;
    const auto first = launches_.size();
    switch (operation.kind) {
      case Kind::kGather:
        launch_segments("ncclAllGather", unit, job_.units[unit].trained);
        if (!operation.keeps_frozen)
          launch_segments("ncclAllGather", unit, job_.units[unit].frozen);
        break;
      case Kind::kReduce:
      case Kind::kReduceToShard:
        launch_segments(job_.options.packs ? kAllToAll : "ncclReduceScatter", unit,
                        job_.units[unit].trained);
        break;
      case Kind::kSumReplicas: launch("ncclAllReduce", unit, sharding_.replicas); break;
      case Kind::kShareMaxima: launch("ncclAllReduce", unit, {}); break;
      case Kind::kHostWait: launch("the download", -1, {}, Launch::kHost); continue;
      default: break;
    }
    for (auto i = first; i < launches_.size(); ++i)
      launches_[i].stream = static_cast<int>(operation.lane);
  }
}

void RankModel::launch(const char* call, int unit, detail::Group group, int stream) {
  static_assert(kStream == static_cast<int>(detail::Lane::kCommunication));
  group = group.among(job_.ranks);
  if (group.size == 1) return;
  std::vector<int> members(group.size);
  for (int number = 0; number < group.size; ++number) members[number] = group.member(rank_, number);
  launches_.push_back({call, unit, std::move(members), stream});
}

void RankModel::launch_segments(const char* call, int unit,
                                const std::vector<detail::Layout::Request>& requests) {
  const detail::Layout layout(requests, sharding_.index, sharding_.group.size, job_.expert_size);
  for (const auto& segment : layout.segments) launch(call, unit, sharding_.group_of(segment));
}

}  // namespace tandem::test
