#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/folder.h"
#include "checkpoint/manifest.h"
#include "checkpoint/stored.h"
#include "engine/loss_history.h"

// Whether a run has diverged, from its checkpoints' manifests alone.
namespace tandem::detail {

using Paths = std::vector<std::filesystem::path>;

Paths paths_of(const std::vector<CheckpointFolder::Item>& items);

/// Reads the manifest. Null if that is damaged; throws if it cannot be read.
std::unique_ptr<StoredCheckpoint> open_unless_damaged(const std::filesystem::path& path);

/// The step of the run's best checkpoint when the one at `path` was saved, if it says so.
std::optional<std::int64_t> best_step_of(const std::filesystem::path& path);
/// The best checkpoint as of `latest`: that one, or another in its folder. Throws if there is none.
std::filesystem::path find_best(const StoredCheckpoint& latest);

/// What a checkpoint says of one engine's training.
struct EngineRecord {
  LossHistory history;
  /// Of all its parameters. It shows a destructive last update, which no loss reflects yet.
  std::optional<double> weight_norm;
  /// What a deterministic engine's bits depend on; empty for any other.
  std::string kernels;

  /// Of the engine that was tracked as `entry`, also from a checkpoint that holds no record.
  static EngineRecord of(const Manifest& manifest, const std::string& entry);
  Texts texts() const;
};

struct Health {
  /// The checkpoints to keep beside the newest, in case that has diverged.
  Paths fallbacks;
  /// Why the run counts as diverged; empty unless it does. A mere suspicion only adds a fallback.
  std::string divergence;
  /// Of a run that has diverged. Empty if there is none.
  std::filesystem::path last_healthy;

  /// Of a run's checkpoints, newest first.
  static Health of(const Paths& checkpoints);
  /// The divergence, and what to do about it.
  std::string advice() const;
};

}  // namespace tandem::detail
