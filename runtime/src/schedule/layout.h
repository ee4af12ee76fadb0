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
///
/// Experts that are shared out have segments of their own, which come last. A rank's flat array has
/// only its own experts there, and they are split among the ranks that have the same ones.
struct Layout {
  struct Request {
    /// Of the whole parameter.
    std::int64_t count;
    /// Bytes per element in the weight buffer.
    int width;
    /// Whether it is stacked experts. The expert size then divides `count`.
    bool experts = false;
  };
  struct Segment {
    int width;
    std::int64_t start;             // in the flat array
    std::int64_t byte_start;        // in the weight buffer
    std::int64_t part;              // elements per rank
    std::int64_t own_start;         // of this rank's part, in the flat array
    std::int64_t shard_start;       // of this rank's part, in its shard
    std::int64_t shard_byte_start;  // the same, in a shard of the weight buffer's bytes
    int ranks;                      // that split it
    bool experts;                   // whether it holds experts that are shared out

    std::int64_t part_bytes() const { return part * width; }
    /// Of this rank's part, in the weight buffer.
    std::int64_t own_byte_start() const { return byte_start + ((own_start - start) * width); }
    /// Whether it holds experts that no other rank of the group has, so that nothing is sent.
    bool is_local() const { return experts && ranks == 1; }
  };
  struct Range {
    std::int64_t begin;
    std::int64_t end;
  };
  struct Slot {
    std::int64_t start;
    /// The flat array holds this many elements of the whole parameter, from its element `first` on.
    std::int64_t count;
    std::int64_t byte_start;
    /// This rank owns the whole parameter's elements [begin, end), from `shard_start` in its shard.
    std::int64_t begin;
    std::int64_t end;
    std::int64_t shard_start;
    std::int64_t first = 0;
    /// Among how many ranks it is shared out: 1 unless it is experts.
    int expert_size = 1;
    /// Its place in its segment, and that segment's `part`.
    std::int64_t offset = 0;
    std::int64_t part = 0;

    /// The elements of the whole parameter that member `rank` of the group owns; maybe none.
    Range range_of(int rank) const;
  };

  /// `rank` is one of a group of `ranks`, which `expert_size` divides.
  Layout(const std::vector<Request>& requests, int rank, int ranks, int expert_size = 1);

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
  /// A rank's parts of the weight buffer.
  std::int64_t shard_bytes = 0;
  /// `length` and `bytes` without the local segments. Those need room in a gradient buffer only if
  /// the gradient shard is bf16, and in a weight buffer only if they must be cast.
  std::int64_t sent_length = 0;
  std::int64_t sent_bytes = 0;
};

}  // namespace tandem::detail
