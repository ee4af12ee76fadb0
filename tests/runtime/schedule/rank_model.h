#pragma once

#include <string>
#include <utility>
#include <vector>

#include "engine/sharding.h"
#include "runtime/schedule/launch_order.h"
#include "runtime/schedule/race_checker.h"
#include "schedule/layout.h"
#include "schedule/schedule.h"

namespace tandem::test {

struct UnitModel {
  std::vector<detail::Layout::Request> trained;
  std::vector<detail::Layout::Request> frozen;
  /// The group of each all-to-all in its forward.
  std::vector<detail::Group> all_to_alls;
};

struct JobModel {
  int ranks = 1;
  int shard_size = 0;
  int expert_size = 1;
  detail::ScheduleOptions options;
  /// The root comes last.
  std::vector<UnitModel> units;
};

/// What one rank's engine launches, without tensors. Calls have NCCL's names. A test on the doubles
/// holds it to the real engine.
class RankModel {
 public:
  static constexpr const char* kAllToAll = "ncclGroupEnd";
  static constexpr int kStream = 1;

  /// Attaches.
  RankModel(const JobModel& job, int rank);

  /// With `votes`, the hosts meet after a call that holds a collective.
  void call(int unit, bool recomputed, bool votes = false);
  /// Through all calls since the last.
  void backward();
  void step();

  const Operations& operations() const { return operations_; }
  const Launches& launches() const { return launches_; }

 private:
  void execute();
  void launch(const char* call, int unit, detail::Group group, int stream = kStream);
  void launch_segments(const char* call, int unit,
                       const std::vector<detail::Layout::Request>& requests);

  JobModel job_;
  int rank_;
  detail::Sharding sharding_;
  detail::Schedule schedule_;
  /// Each with whether it is recomputed.
  std::vector<std::pair<int, bool>> calls_;
  Operations operations_;
  Launches launches_;
};

}  // namespace tandem::test
