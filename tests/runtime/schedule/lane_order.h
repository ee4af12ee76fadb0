#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "schedule/operation.h"
#include "support/ordering.h"
#include "tandem/error.h"

namespace tandem::test {

/// The race checker's knowledge of what precedes what on one rank's lanes. It throws each fault.
class LaneOrder {
 public:
  enum Memory : std::uint8_t {
    kWeights,
    kGradients,
    kPacked,
    kShard,
    kGradShard,
    kLocalGradShard,  // the part for experts that are never reduced, which backward writes itself
    kFrozenShard,
    kComputeShard,
    kOffloadBuffer,
    kMaxima,
  };
  static constexpr int kWhole = -1;

  void record() { events_[{now.signal, now.buffer}] = clock(); }
  void wait() { merge(clock(), event()); }
  void wait_on_host() {
    merge(host_clock_, event());
    for (auto& each : clocks_) merge(each, host_clock_);
  }

  void touch(Memory memory, int index, bool writes, int chunk = kWhole) {
    const int lane = static_cast<int>(now.lane);
    if (const auto race = log_.add(access(memory, index, writes, chunk), lane, clock()))
      throw Error(*race);
  }
  void touch_on_host(Memory memory, int index, bool writes) const {
    if (const auto race = log_.conflict(access(memory, index, writes, kWhole), host_clock_))
      throw Error("the host in ", *race);
  }

  void require(bool holds, const char* fault) const {
    if (!holds) throw Error(describe(), " ", fault);
  }

  /// The operation that the calls above are about.
  detail::Operation now;

 private:
  VectorClock& clock() { return clocks_[static_cast<int>(now.lane)]; }

  const VectorClock& event() {
    require(events_.contains({now.signal, now.buffer}),
            "waits for an event that was never recorded");
    return events_[{now.signal, now.buffer}];
  }

  std::string describe() const {
    return detail::concat("operation ", static_cast<int>(now.kind), " of unit ", now.unit,
                          " on buffer ", now.buffer);
  }

  AccessLog::Access access(Memory memory, int index, bool writes, int chunk) const {
    constexpr std::uint64_t kMostChunks = 1 << 16;
    const std::uint64_t place = ((std::uint64_t{memory} << 16) + index) * kMostChunks;
    if (chunk == kWhole) return {place, place + kMostChunks, writes, describe()};
    return {place + chunk, place + chunk + 1, writes, describe()};
  }

  std::array<VectorClock, detail::kLanes> clocks_;
  VectorClock host_clock_;
  std::map<std::pair<detail::Signal, int>, VectorClock> events_;
  AccessLog log_;
};

}  // namespace tandem::test
