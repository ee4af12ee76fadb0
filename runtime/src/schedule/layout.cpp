#include "schedule/layout.h"

#include <algorithm>
#include <set>
#include <utility>

namespace tandem::detail {

Layout::Range Layout::Slot::range_of(int rank) const {
  const std::int64_t held_from = (rank % expert_size) * count;
  const std::int64_t before = ((rank / expert_size) * part) - offset;
  return {held_from + std::clamp<std::int64_t>(before, 0, count),
          held_from + std::clamp<std::int64_t>(before + part, 0, count)};
}

Layout::Layout(const std::vector<Request>& requests, int rank, int ranks, int expert_size)
    : slots(requests.size()) {
  // Requests with the same number of sharers and the same width make a segment.
  const auto kind_of = [&](const Request& request) {
    return std::pair(request.experts ? expert_size : 1, request.width);
  };
  std::set<std::pair<int, int>> kinds;
  for (const auto& request : requests) kinds.insert(kind_of(request));

  for (const auto& kind : kinds) {
    const auto [sharers, width] = kind;
    std::int64_t used = 0;
    for (const auto& request : requests) {
      if (kind_of(request) == kind) used += round_up(request.count / sharers, kAlignment);
    }
    const int splitters = ranks / sharers;
    const std::int64_t part = round_up(used, kAlignment * splitters) / splitters;
    const Segment segment{.width = width,
                          .start = length,
                          .byte_start = bytes,
                          .part = part,
                          .own_start = length + ((rank / sharers) * part),
                          .shard_start = shard_length,
                          .shard_byte_start = shard_bytes,
                          .ranks = splitters,
                          .experts = sharers > 1};

    std::int64_t offset = 0;
    for (std::size_t i = 0; i < requests.size(); ++i) {
      if (kind_of(requests[i]) != kind) continue;
      const std::int64_t count = requests[i].count / sharers;
      const std::int64_t start = segment.start + offset;
      auto& slot = slots[i];
      slot = {.start = start,
              .count = count,
              .byte_start = segment.byte_start + (offset * width),
              .shard_start =
                  shard_length + std::clamp<std::int64_t>(start - segment.own_start, 0, part),
              .first = (rank % sharers) * count,
              .expert_size = sharers,
              .offset = offset,
              .part = part};
      const Range own = slot.range_of(rank);
      slot.begin = own.begin;
      slot.end = own.end;
      offset += round_up(count, kAlignment);
    }
    if (part > 0) segments.push_back(segment);
    length += part * splitters;
    shard_length += part;
    bytes += segment.part_bytes() * splitters;
    shard_bytes += segment.part_bytes();
    if (segment.is_local()) continue;
    sent_length = length;
    sent_bytes = bytes;
  }
}

}  // namespace tandem::detail
