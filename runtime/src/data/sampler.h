#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "data/order.h"
#include "data/packing.h"
#include "tandem/last_batch.h"

namespace tandem::detail {

/// The element at `index` of a permutation of [0, size) that `key` chooses. It needs no table.
std::int64_t permute(std::int64_t index, std::int64_t size, std::uint64_t key);

/// Which sample goes where, as a pure function of the position: the count of samples consumed.
struct Sampler {
  /// A rank's micro-batch: number `number` of the step that starts at `step`.
  struct Place {
    std::int64_t step = 0;
    std::int64_t number = 0;
  };
  struct Pick {
    std::int64_t position;
    std::int64_t index;
    std::uint64_t seed;
    bool filler;
  };

  /// `position`, or the next epoch's start if the samples from there on are dropped.
  std::int64_t step_start(std::int64_t position) const;
  /// The start of the step after the one that starts at `step`.
  std::int64_t next_step(std::int64_t step) const;
  std::int64_t micro_batches(std::int64_t step) const;
  Place next(Place place) const;
  /// The samples in a micro-batch, the same on all ranks. If it is packed they are its parts, or 1
  /// where it has none.
  std::int64_t rows(Place place) const;
  /// Of a micro-batch that is not packed.
  Pick pick(Place place, std::int64_t row) const;
  std::shared_ptr<const PackedRow> packed_row(Place place) const;
  Pick at(std::int64_t position) const;
  /// Lets a source that streams fetch what comes from `place` on.
  void read_ahead(Place place) const;
  /// The lengths of a step's samples, without filler.
  std::vector<std::int64_t> lengths(std::int64_t step) const;
  /// The tokens in all ranks' micro-batches of a step whose samples have `each` length.
  std::int64_t computed_tokens(std::int64_t step, const std::vector<std::int64_t>& each) const;

  std::int64_t size;
  std::int64_t global_batch;
  std::int64_t micro_batch;
  bool shuffle;
  std::uint64_t seed;
  LastBatch last_batch;
  /// The ranks that split a sequence count as one.
  int rank;
  int ranks;
  std::shared_ptr<const Order> order = order_or_plain(nullptr, size);
  /// By a sample's index. Empty if lengths are unknown.
  std::function<std::int64_t(std::int64_t)> length_of;
  /// Null unless micro-batches are packed.
  std::shared_ptr<Packer> packer;
  int context_size = 1;

 private:
  Packer::Rows packed_rows(std::int64_t step) const;
  Order::Seed order_seed() const { return shuffle ? Order::Seed(seed) : std::nullopt; }
  /// The samples of a step that are no filler.
  std::int64_t samples(std::int64_t step) const;
};

}  // namespace tandem::detail
