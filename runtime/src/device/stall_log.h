#pragma once

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "backend.h"

namespace tandem::detail {

/// The intervals in which compute waited for communication.
using Stalls = std::vector<std::pair<Stamp, Stamp>>;

/// One engine's stalls in a step.
struct StallLog {
  void add(const Stamp& begin, const Stamp& end) {
    // An engine that only passes gradients on never ends a step.
    constexpr std::size_t kMostStalls = 1 << 16;
    if (stalls.size() == kMostStalls) stalls.clear();
    stalls.emplace_back(begin, end);
  }

  Stalls stalls;
  /// While it is set, `inline_collective` adds its waits, whoever calls it.
  bool is_training = false;
};

/// The logs of a world's engines, as its shared state.
struct StallLogs {
  std::vector<std::weak_ptr<StallLog>> all;
};

}  // namespace tandem::detail
