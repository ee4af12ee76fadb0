#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/health.h"
#include "checkpoint/stored.h"
#include "world_state.h"

namespace tandem::detail {

/// The checkpoint to resume from, and the newer ones that were skipped.
struct FoundCheckpoint {
  std::unique_ptr<StoredCheckpoint> stored;
  /// Those that a rollback leaves behind, newest first, and why.
  Paths unhealthy;
  std::string divergence;
  Paths damaged;
  /// What is wrong with each of those.
  std::vector<std::string> faults;

  // These log a warning. With `set_aside` they also rename the checkpoints, which would otherwise
  // count as newer than what is saved next. One rank calls them.
  void skip_damaged(bool set_aside) const;
  void skip_unhealthy(bool set_aside) const;
};

/// Finds the checkpoint to resume, the same on all ranks. All ranks make every call.
class Finder {
 public:
  explicit Finder(WorldState& world) : world_(world) {}

  /// Runs `work` with the timeout paused, and throws on all ranks if it throws on any.
  void on_disk(const char* call, const std::function<void()>& work);
  void on_first_rank(const char* call, const std::function<void()>& work);
  /// What `make` returns on rank 0. Hosts may see a folder's changes at different times.
  Paths list(const std::function<Paths()>& make);
  /// The first of `checkpoints` that is undamaged; with `rollback`, from the last healthy one on.
  FoundCheckpoint choose(Paths checkpoints, bool rollback);

 private:
  std::function<void()> without_timeout(const std::function<void()>& work);
  void open_first_intact(const Paths& checkpoints, FoundCheckpoint& found);

  WorldState& world_;
};

}  // namespace tandem::detail
