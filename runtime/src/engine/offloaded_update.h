#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "engine/optimizers.h"
#include "engine/unit.h"
#include "optim/pieces.h"
#include "world_state.h"

namespace tandem::detail {

/// The shape of a buffer. It has a row for the master weights, and one for each state tensor that a
/// slice needs. In every row an element lies as far from the start as it does from that of its
/// chunk.
struct OffloadBuffer {
  OffloadBuffer(const std::vector<Unit*>& units, std::int64_t chunk_length,
                std::int64_t state_tensors);
  std::int64_t bytes() const { return rows * row_length * width; }

  std::int64_t rows;
  std::int64_t row_length = 0;
  /// The bytes of an element.
  std::int64_t width;
};

/// One pass of a step's update over offloaded shards, cut into chunks. The schedule says when each
/// chunk is in which buffer. It keeps the host memory that it copies alive.
class OffloadedUpdate {
 public:
  /// `units` are in the schedule's order. A chunk has at most `chunk_length` elements.
  OffloadedUpdate(WorldState& world, const std::vector<Unit*>& units,
                  std::vector<OptimizerWork> work, std::int64_t chunk_length, UpdateStep step);

  /// For each unit, the number of chunks in which there is something to update.
  std::vector<int> chunks() const;
  /// The size of one buffer.
  std::int64_t buffer_bytes() const { return buffer_.bytes(); }

  // These two only queue copies.
  void upload(int unit, int chunk, const at::Tensor& buffer, Stream stream) const;
  void download(int unit, int chunk, const at::Tensor& buffer, Stream stream) const;
  /// Runs the optimizers on the buffer, and casts the new weights into the unit's compute shard.
  void update(int unit, int chunk, const at::Tensor& buffer) const;

 private:
  /// The elements [start, start + length) of a slice, which lie at `column` in each row.
  struct Piece {
    std::size_t optimizer;
    const SlicePiece* slice;
    std::int64_t start;
    std::int64_t length;
    std::int64_t column;
  };
  /// Between host memory and the buffer's bytes from `offset` on.
  struct Copy {
    std::byte* host;
    std::int64_t offset;
    std::int64_t bytes;
  };
  struct Chunk {
    /// In the shard.
    std::int64_t start = 0;
    /// In the order of their columns.
    std::vector<Piece> pieces;
    /// The columns of the master weights that travel: all from the first piece to the last.
    std::int64_t first_column = 0;
    std::int64_t columns = 0;
    std::vector<Copy> copies;
  };
  struct UnitChunks {
    Unit* unit;
    at::Tensor shard;
    std::vector<Chunk> chunks;
  };

  /// If not, their row stays unused.
  bool moves_weights() const { return step_.pass == UpdatePass::kUpdate; }
  std::vector<Chunk> cut_into_chunks(Unit& unit) const;
  void plan_copies(Chunk& chunk, const at::Tensor& shard) const;

  WorldState& world_;
  std::vector<OptimizerWork> work_;
  UpdateStep step_;
  at::ScalarType dtype_;
  OffloadBuffer buffer_;
  std::vector<UnitChunks> units_;
};

}  // namespace tandem::detail
