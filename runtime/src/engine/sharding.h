#pragma once

#include "backend.h"

namespace tandem::detail {

/// Which ranks split a unit's weights between them, and which hold the same shard.
struct Sharding {
  /// `shard_size` divides `ranks`, or is 0 for all of them.
  Sharding(int rank, int ranks, int shard_size)
      : group(Group{1, shard_size}.among(ranks)),
        replicas{group.size, ranks / group.size},
        index(group.index(rank)),
        is_first_replica(replicas.index(rank) == 0) {}

  bool is_replicated() const { return replicas.size > 1; }

  /// The ranks that each hold a different shard.
  Group group;
  /// The ranks that hold the same shard.
  Group replicas;
  /// This rank's number in its group.
  int index;
  /// Only the first replica of a shard counts in the gradient norm and writes it to files.
  bool is_first_replica;
};

}  // namespace tandem::detail
