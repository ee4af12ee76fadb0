#include "schedule/layout.h"

#include <algorithm>
#include <set>

namespace tandem::detail {

Layout::Layout(const std::vector<Request>& requests, int rank, int ranks) : slots(requests.size()) {
  std::set<int> widths;
  for (const auto& request : requests) widths.insert(request.width);

  for (const int width : widths) {
    std::int64_t used = 0;
    for (const auto& request : requests) {
      if (request.width == width) used += round_up(request.count, kAlignment);
    }
    const std::int64_t part = round_up(used, kAlignment * ranks) / ranks;
    const Segment segment{.width = width,
                          .start = length,
                          .byte_start = bytes,
                          .part = part,
                          .own_start = length + (rank * part),
                          .shard_start = shard_length};

    std::int64_t start = segment.start;
    for (std::size_t i = 0; i < requests.size(); ++i) {
      if (requests[i].width != width) continue;
      const std::int64_t count = requests[i].count;
      const std::int64_t before = segment.own_start - start;
      slots[i] = {.start = start,
                  .count = count,
                  .byte_start = segment.byte_start + ((start - segment.start) * width),
                  .begin = std::clamp<std::int64_t>(before, 0, count),
                  .end = std::clamp<std::int64_t>(before + part, 0, count),
                  .shard_start = segment.shard_start + std::clamp<std::int64_t>(-before, 0, part)};
      start += round_up(count, kAlignment);
    }
    if (part > 0) segments.push_back(segment);
    length += part * ranks;
    shard_length += part;
    bytes += part * ranks * width;
  }
}

}  // namespace tandem::detail
