#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>

namespace tandem::test {

/// For each stream, how many of its operations are known to have come before.
using VectorClock = std::map<int, std::uint64_t>;

inline void merge(VectorClock& into, const VectorClock& from) {
  for (const auto& [stream, time] : from) into[stream] = std::max(into[stream], time);
}

/// Finds accesses to the same range, one of them a write, that nothing orders.
class AccessLog {
 public:
  struct Access {
    std::uint64_t begin;
    std::uint64_t end;
    bool writes;
    std::string what;
  };

  /// The race, if `access` has one when made at `now`.
  std::optional<std::string> conflict(const Access& access, const VectorClock& now) const {
    for (const auto& [earlier, stream, time] : entries_) {
      if (earlier.end <= access.begin || access.end <= earlier.begin) continue;
      if (!earlier.writes && !access.writes) continue;
      const auto known = now.find(stream);
      if (known == now.end() || known->second < time)
        return access.what + " races with " + earlier.what;
    }
    return std::nullopt;
  }

  /// The same, for the next operation of `stream`, whose clock this advances.
  std::optional<std::string> add(const Access& access, int stream, VectorClock& clock) {
    const auto time = ++clock[stream];
    auto race = conflict(access, clock);
    // What this write covers and follows can no longer be the first to race with anything.
    std::erase_if(entries_, [&](const Entry& entry) {
      return access.writes && access.begin <= entry.access.begin && entry.access.end <= access.end;
    });
    entries_.push_back({access, stream, time});
    if (entries_.size() > kMostEntries) entries_.pop_front();
    return race;
  }

  /// For memory that starts a new life.
  void forget(std::uint64_t begin, std::uint64_t end) {
    std::erase_if(entries_, [&](const Entry& entry) {
      return entry.access.begin < end && begin < entry.access.end;
    });
  }

 private:
  static constexpr std::size_t kMostEntries = 1024;
  struct Entry {
    Access access;
    int stream;
    std::uint64_t time;
  };
  std::deque<Entry> entries_;
};

}  // namespace tandem::test
