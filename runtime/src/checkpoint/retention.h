#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>

#include "checkpoint/folder.h"
#include "checkpoint/health.h"

namespace tandem::detail {

/// Which of a run's checkpoints stay. It acts on rank 0, and from one thread at a time.
class Retention {
 public:
  static constexpr int kDefaultKeep = 2;

  /// `keep` is what this job was told, if anything.
  Retention(CheckpointFolder folder, std::optional<int> keep)
      : folder_(std::move(folder)), is_told_(keep), keep_(keep.value_or(kDefaultKeep)) {}

  /// 0 for all.
  std::int64_t keep() const { return keep_; }
  /// Unless this job was told, takes on what the jobs that wrote `checkpoints` kept.
  void inherit(const Paths& checkpoints);
  /// Deletes drafts and all that need not stay, and warns if the run has diverged. A failure costs
  /// only a warning.
  void prune();

 private:
  CheckpointFolder folder_;
  bool is_told_;
  std::int64_t keep_;
  /// Kept on purpose by a job that left no word of how many it wanted.
  Paths inherited_;
  /// The last healthy checkpoint, as the warning about this divergence named it.
  std::optional<std::filesystem::path> announced_;
};

}  // namespace tandem::detail
