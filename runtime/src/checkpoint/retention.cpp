#include "checkpoint/retention.h"

#include <algorithm>
#include <exception>
#include <iterator>
#include <set>

#include "io/file.h"
#include "tandem/error.h"
#include "tandem/log.h"

namespace tandem::detail {

void Retention::inherit(const Paths& checkpoints) {
  if (is_explicit_) return;
  std::optional<std::int64_t> recorded;
  inherited_.clear();
  for (const auto& path : checkpoints) try {
      const auto stored = open_unless_damaged(path);
      if (stored && !recorded) recorded = stored->manifest().keep;
      if (stored && !stored->manifest().keep) inherited_.push_back(path);
    } catch (const CannotRead&) {
      inherited_.push_back(path);
    }
  keep_ = recorded == 0 ? 0 : std::max<std::int64_t>(recorded.value_or(0), kDefaultKeep);
  if (std::ssize(inherited_) <= kDefaultKeep) inherited_.clear();

  const char* remedy = "; --keep (keep in CheckpointOptions) changes that";
  if (keep_ != kDefaultKeep) {
    log::info(concat("[resume] keeping ", keep_ == 0 ? "all" : concat(keep_),
                     " checkpoints, as the job before did", remedy));
  } else if (!inherited_.empty()) {
    log::info(concat("[resume] the ", inherited_.size(),
                     " checkpoints that an earlier job kept will stay", remedy));
  }
}

void Retention::prune() try {
  const auto items = folder_.list();
  const auto health = Health::of(paths_of(items));
  if (health.divergence.empty()) {
    announced_.reset();
  } else if (std::exchange(announced_, health.last_healthy) != health.last_healthy) {
    log::warning("[Checkpoints] " + health.advice());
  }

  Paths surplus;
  // A resume may fall back to any checkpoint that stays, and then needs the best as of that one.
  std::set<std::int64_t> best_steps;
  std::int64_t steps = 0;
  std::int64_t last_step = -1;
  for (const auto& item : items) {
    const bool is_superseded = std::exchange(last_step, item.step) == item.step;
    const bool is_old = !is_superseded && keep_ > 0 && ++steps > keep_ &&
                        std::ranges::count(inherited_, item.path) == 0;
    const bool is_best = !is_superseded && best_steps.contains(item.step);
    if ((is_superseded || is_old) && !is_best &&
        std::ranges::count(health.fallbacks, item.path) == 0) {
      surplus.push_back(item.path);
    } else if (keep_ > 0) {
      if (const auto best = best_step_of(item.path)) best_steps.insert(*best);
    }
  }
  folder_.remove(surplus);
} catch (const std::exception& error) {
  log::warning(concat("[Checkpoints] old checkpoints stay on the disk: ", error.what()));
}

}  // namespace tandem::detail
