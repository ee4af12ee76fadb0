#pragma once

#include <cstdint>
#include <vector>

namespace tandem::detail {

/// In elements. Parameters and shards start at multiples of it, which suits vector loads and NCCL.
constexpr std::int64_t kAlignment = 64;

constexpr std::int64_t round_up(std::int64_t value, std::int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

/// Where a unit's parameters lie in its flat array, and which part of that a rank owns.
///
/// Parameters of one element width lie end to end in a segment, and a segment is split evenly among
/// the ranks. Most units have one. A rank's shard is its parts of the segments, one after another.
struct Layout {
  struct Request {
    std::int64_t count;
    /// Bytes per element in the weight buffer.
    int width;
  };
  struct Segment {
    int width;
    std::int64_t start;        // in the flat array
    std::int64_t byte_start;   // in the weight buffer
    std::int64_t part;         // elements per rank
    std::int64_t own_start;    // of this rank's part, in the flat array
    std::int64_t shard_start;  // of this rank's part, in its shard
  };
  struct Slot {
    std::int64_t start;
    std::int64_t count;
    std::int64_t byte_start;
    /// This rank owns the parameter's elements [begin, end), from `shard_start` in its shard.
    std::int64_t begin;
    std::int64_t end;
    std::int64_t shard_start;
  };

  Layout(const std::vector<Request>& requests, int rank, int ranks);

  /// A rank's elements of the segment of width 1, which comes first if there is one.
  std::int64_t fp8_part() const {
    return !segments.empty() && segments.front().width == 1 ? segments.front().part : 0;
  }

  std::vector<Segment> segments;
  /// One for each request.
  std::vector<Slot> slots;
  std::int64_t length = 0;
  std::int64_t shard_length = 0;
  std::int64_t bytes = 0;
};

}  // namespace tandem::detail
