#include "checkpoint/health.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <iomanip>

#include "io/file.h"
#include "io/text.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

// If the weights' norm grows by more than this between two checkpoints, the earlier one is kept;
// and if by more than the second, the run has diverged.
constexpr double kSuspiciousGrowth = 2;
constexpr double kDivergedGrowth = 10;

/// An earlier checkpoint, by its place in the list.
struct Earlier {
  std::size_t index;
  EngineRecord record;
};

/// The newest checkpoint from `start` on whose last step was good, and after which another good
/// step came; or else the oldest. Adds to `unread` the newer ones whose manifests are damaged.
std::optional<Earlier> find_fallback(const Paths& checkpoints, std::size_t start,
                                     const std::string& entry, const LossHistory& history,
                                     Paths& unread) {
  std::optional<Earlier> oldest;
  for (auto index = start; index < checkpoints.size(); ++index) {
    const auto stored = open_unless_damaged(checkpoints[index]);
    if (!stored) {
      unread.push_back(checkpoints[index]);
      continue;
    }
    const auto& saved =
        oldest.emplace(Earlier{index, EngineRecord::of(stored->manifest(), entry)}).record.history;
    if (saved.ends_well() && saved.steps() < history.last_good_step()) break;
  }
  return oldest;
}

bool has_grown(const EngineRecord& saved, const EngineRecord& now, double factor) {
  if (!now.weight_norm || !std::isfinite(saved.weight_norm.value_or(0))) return false;
  if (!std::isfinite(*now.weight_norm)) return true;
  // Weights that are still untrained may be nearly zero.
  return saved.weight_norm && saved.history.steps() > 0 &&
         *now.weight_norm > factor * *saved.weight_norm;
}

std::string find_divergence(const EngineRecord& now, const std::optional<Earlier>& fallback) {
  if (now.history.has_diverged()) return now.history.describe();
  if (!fallback || !has_grown(fallback->record, now, kDivergedGrowth)) return "";
  const double norm = now.weight_norm.value_or(0);
  if (!std::isfinite(norm)) return "the weights' norm is not finite";
  return concat("the weights' norm is ", norm, ", and was ",
                fallback->record.weight_norm.value_or(0));
}

}  // namespace

Paths paths_of(const std::vector<CheckpointFolder::Item>& items) {
  Paths paths;
  paths.reserve(items.size());
  for (const auto& item : items) paths.push_back(item.path);
  return paths;
}

std::unique_ptr<StoredCheckpoint> open_unless_damaged(const std::filesystem::path& path) try {
  return std::make_unique<StoredCheckpoint>(path);
} catch (const CannotRead&) {
  throw;
} catch (const Error&) {
  return nullptr;
}

std::optional<std::int64_t> best_step_of(const std::filesystem::path& path) try {
  return StoredCheckpoint(path).manifest().best;
} catch (const Error&) {
  return std::nullopt;
}

std::filesystem::path find_best(const StoredCheckpoint& latest) {
  const auto best = latest.manifest().best;
  if (!best) {
    throw Error("the run of '", latest.path().string(),
                "' has no best checkpoint; train with --keep-best (or call save_best)");
  }
  if (*best == latest.manifest().step) return latest.path();
  const CheckpointFolder folder(std::filesystem::canonical(latest.path()).parent_path());
  for (const auto& item : folder.list()) {
    if (item.step == *best) return item.path;
  }
  throw Error("the best checkpoint, of step ", *best, ", is no longer in '", folder.path().string(),
              "'");
}

EngineRecord EngineRecord::of(const Manifest& manifest, const std::string& entry) {
  const auto text_in = [](const Texts& texts, const std::string& name) {
    const auto found = texts.find(name);
    return found == texts.end() ? "" : found->second;
  };
  const auto found = manifest.engines.find(entry);
  if (found == manifest.engines.end()) {
    const auto skipped =
        to_number<std::int64_t>(text_in(manifest.values, entry + "/skipped_in_a_row"));
    return {.history = LossHistory::unrecorded(manifest.step, skipped.value_or(0))};
  }
  return {.history = LossHistory(found->second),
          .weight_norm = to_number<double>(text_in(found->second, "weight_norm")),
          .kernels = text_in(found->second, "kernels")};
}

Texts EngineRecord::texts() const {
  auto texts = history.texts();
  if (weight_norm) texts["weight_norm"] = concat(std::setprecision(3), *weight_norm);
  if (!kernels.empty()) texts["kernels"] = kernels;
  return texts;
}

Health Health::of(const Paths& checkpoints) {
  std::size_t start = 0;
  std::unique_ptr<StoredCheckpoint> newest;
  while (!newest && start < checkpoints.size()) newest = open_unless_damaged(checkpoints[start++]);
  Health health;
  if (!newest) return health;

  // Each engine can diverge on its own, so each has a fallback. The oldest of those suits all.
  std::size_t last_healthy = 0;
  const auto& engines = newest->manifest().engines;
  for (const auto& [entry, texts] : engines) {
    const auto now = EngineRecord::of(newest->manifest(), entry);
    if (now.history.steps() == 0) continue;
    Paths unread;
    const auto fallback = find_fallback(checkpoints, start, entry, now.history, unread);
    if (now.history.ends_well() &&
        !(fallback && has_grown(fallback->record, now, kSuspiciousGrowth)))
      continue;
    health.fallbacks.insert(health.fallbacks.end(), unread.begin(), unread.end());
    if (fallback) health.fallbacks.push_back(checkpoints[fallback->index]);

    const auto divergence = find_divergence(now, fallback);
    if (divergence.empty()) continue;
    health.divergence += concat(health.divergence.empty() ? "" : "; ",
                                engines.size() > 1 ? "for '" + entry + "', " : "", divergence);
    const bool is_healthy = fallback && fallback->record.history.seems_healthy();
    last_healthy = std::max(last_healthy, is_healthy ? fallback->index : checkpoints.size());
  }
  if (health.divergence.empty()) return health;
  health.divergence =
      concat("the run has diverged: at step ", newest->manifest().step, " ", health.divergence);
  if (last_healthy < checkpoints.size()) health.last_healthy = checkpoints[last_healthy];
  return health;
}

std::string Health::advice() const {
  if (last_healthy.empty())
    return divergence + ". It has no healthy checkpoint; to start anew, use another folder";
  return concat(divergence, ". Its last healthy checkpoint is '", last_healthy.string(),
                "'; to go back to that, resume with --rollback (rollback in ResumeOptions)");
}

}  // namespace tandem::detail
