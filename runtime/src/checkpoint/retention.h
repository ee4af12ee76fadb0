#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>

#include "checkpoint/folder.h"
#include "checkpoint/health.h"

namespace tandem::detail {

/// Decides which of a run's checkpoints to keep, and deletes the others. It acts on rank 0, and
/// from one thread at a time.
class Retention {
 public:
  static constexpr int kDefaultKeep = 2;

  /// `keep` is this job's option, if it was set.
  Retention(CheckpointFolder folder, std::optional<int> keep)
      : folder_(std::move(folder)), is_explicit_(keep), keep_(keep.value_or(kDefaultKeep)) {}

  /// 0 for all.
  std::int64_t keep() const { return keep_; }
  /// Unless `keep` was set, adopts the number that the jobs that wrote `checkpoints` kept.
  void inherit(const Paths& checkpoints);
  /// Deletes drafts and all that need not stay, and warns if the run has diverged. A failure is
  /// only a warning.
  void prune();

 private:
  CheckpointFolder folder_;
  bool is_explicit_;
  std::int64_t keep_;
  /// Those of an earlier job that kept more than the default, but did not record how many.
  Paths inherited_;
  /// The last healthy checkpoint, as the warning about this divergence named it.
  std::optional<std::filesystem::path> announced_;
};

}  // namespace tandem::detail
