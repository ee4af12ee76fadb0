#include "checkpoint/finder.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <ranges>
#include <sstream>
#include <utility>

#include "checkpoint/folder.h"
#include "io/file.h"
#include "io/text.h"
#include "tandem/error.h"
#include "tandem/log.h"

namespace tandem::detail {

void FoundCheckpoint::skip_damaged(bool set_aside) const {
  for (std::size_t i = 0; i < damaged.size(); ++i) {
    const auto aside = set_aside ? CheckpointFolder::set_aside(damaged[i], "damaged") : damaged[i];
    log::warning(concat("[resume] ", faults[i], ". Falling back to '", stored->path().string(),
                        "'; the damaged one is kept as '", aside.string(), "'"));
  }
}

void FoundCheckpoint::skip_unhealthy(bool set_aside) const {
  if (unhealthy.empty()) return;
  // The newest is renamed last, so that a job that is killed in between rolls back again.
  std::filesystem::path newest;
  for (const auto& path : std::views::reverse(unhealthy))
    newest = set_aside ? CheckpointFolder::set_aside(path, "diverged") : path;
  log::warning(concat("[resume] ", divergence, ". Going back to '", stored->path().string(), "'; ",
                      unhealthy.size(), " later checkpoint(s) stay on the disk, the newest as '",
                      newest.string(), "'"));
}

std::function<void()> Finder::without_timeout(const std::function<void()>& work) {
  return [this, work] {
    const auto paused = world_.pause_timeout();
    work();
  };
}

void Finder::on_disk(const char* call, const std::function<void()>& work) {
  world_.host().all_or_none(call, without_timeout(work));
}

void Finder::on_first_rank(const char* call, const std::function<void()>& work) {
  on_disk(call, [&] {
    if (world_.rank() == 0) work();
  });
}

Paths Finder::list(const std::function<Paths()>& make) {
  std::string joined;
  on_first_rank("resume", [&] {
    for (const auto& path : make()) joined.append(path).push_back('\0');
  });
  std::istringstream names(world_.host().broadcast("resume", joined));
  Paths paths;
  for (std::string name; std::getline(names, name, '\0');) paths.emplace_back(name);
  return paths;
}

FoundCheckpoint Finder::choose(Paths checkpoints, bool rollback) {
  FoundCheckpoint found;
  found.unhealthy = list([&]() -> Paths {
    Health health;
    try {
      health = Health::of(checkpoints);
    } catch (const CannotRead&) {
      if (rollback) throw;  // without it, only the checkpoint that is resumed must be readable
    }
    found.divergence = health.divergence;
    if (health.divergence.empty()) return {};
    if (!rollback) {
      log::warning("[resume] " + health.advice());
      return {};
    }
    if (health.last_healthy.empty()) throw Error("cannot roll back: ", health.advice());
    return {checkpoints.begin(), std::ranges::find(checkpoints, health.last_healthy)};
  });
  checkpoints.erase(checkpoints.begin(), checkpoints.begin() + std::ssize(found.unhealthy));
  open_first_intact(checkpoints, found);
  return found;
}

void Finder::open_first_intact(const Paths& checkpoints, FoundCheckpoint& found) {
  for (const auto& path : checkpoints) {
    std::uint8_t may_be_intact = 0;
    const auto open = [&] {
      try {
        found.stored = std::make_unique<StoredCheckpoint>(path);
        found.stored->verify(world_.rank(), world_.size());
      } catch (const std::exception& error) {
        may_be_intact = dynamic_cast<const CannotRead*>(&error) != nullptr ||
                        dynamic_cast<const Error*>(&error) == nullptr;
        throw;
      }
    };
    auto fault = world_.host().first_failure("resume", without_timeout(open));
    if (fault.empty()) return;
    world_.host().merge_flags("resume", {&may_be_intact, 1});
    if (may_be_intact != 0) throw Error("[resume] ", fault);
    found.damaged.push_back(path);
    found.faults.push_back(std::move(fault));
  }
  throw Error("[resume] no ", found.unhealthy.empty() ? "" : "healthy ",
              "checkpoint is whole: ", join(found.faults, "; "),
              ". To start anew, use another folder");
}

}  // namespace tandem::detail
