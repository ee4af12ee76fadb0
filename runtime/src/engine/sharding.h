#pragma once

#include "backend.h"
#include "schedule/layout.h"

namespace tandem::detail {

/// Which ranks split a unit's weights between them, and which hold the same shard.
struct Sharding {
  /// `shard_size` divides `ranks`, or is 0 for all of them. `expert_size` divides that.
  Sharding(int rank, int ranks, int shard_size, int expert_size = 1)
      : group(Group{1, shard_size}.among(ranks)),
        replicas{group.size, ranks / group.size},
        expert_group{1, expert_size},
        same_experts{expert_size, group.size / expert_size},
        index(group.index(rank)),
        is_first_replica(replicas.index(rank) == 0) {}

  bool is_replicated() const { return replicas.size > 1; }
  /// The ranks that split a segment.
  Group group_of(const Layout::Segment& segment) const {
    return segment.experts ? same_experts : group;
  }

  /// The ranks that each hold a different shard.
  Group group;
  /// The ranks that hold the same shard.
  Group replicas;
  /// The ranks among which the experts are shared out.
  Group expert_group;
  /// The members of `group` that compute with the same experts.
  Group same_experts;
  /// This rank's number in its group.
  int index;
  /// Only the first replica of a shard counts in the gradient norm and writes it to files.
  bool is_first_replica;
};

}  // namespace tandem::detail
