#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "muon/newton_schulz.h"
#include "schedule/matrix_owners.h"
#include "world_state.h"

namespace tandem::detail {

/// What torch.optim.Muon's "match_rms_adamw" multiplies an orthogonalised matrix by.
double rms_scale(std::int64_t rows, std::int64_t columns);

/// NCCL allocates memory when two ranks first exchange something. This has it do so before
/// libtorch's cache may have taken all. All ranks call it.
void connect_for_rounds(WorldState& world);

/// A rank's slice of a weight.
struct MatrixSlice {
  /// Its first element in the weight.
  std::int64_t begin;
  /// What the update will multiply all of it by. That saves a pass over matrices with this scale.
  double scale;
};

/// One rank's part in one of the rounds of `MatrixOwners`.
///
/// It has three bf16 buffers. `owned` holds its own matrices, by shape. The all-to-alls run between
/// `held`, with its parts of others' matrices by owner, and `staged`, with the parts of its own
/// matrices by holder.
class MuonRound {
 public:
  /// `slices` are those of `rank`, one for each weight.
  MuonRound(const MatrixOwners& owners, const std::vector<Matrix>& matrices, int rank,
            const std::vector<MatrixSlice>& slices);

  /// `gradients` are this rank's slices of the weights. What they hold of the round's matrices is
  /// orthogonalised, and multiplied by its `rms_scale` over the slice's. All ranks call it.
  void run(WorldState& world, const std::vector<at::Tensor>& gradients,
           const NewtonSchulzSettings& settings) const;

 private:
  /// Elements from `start` in one tensor that are also from `place` in a buffer.
  struct Run {
    /// Of a gradient: its index, and what the results are multiplied by.
    int weight;
    double scale;
    std::int64_t start;
    std::int64_t place;
    std::int64_t count;
  };
  using Runs = std::vector<Run>;
  struct Batch {
    Matrix first;
    std::int64_t start;
    std::int64_t count;
  };
  /// For each rank of the world, in bytes.
  struct Ranges {
    std::vector<ByteRange> held;
    std::vector<ByteRange> staged;
  };

  static void append(Runs& runs, const Run& run);
  /// Places `runs` at the end of a buffer of `length` elements, which grows.
  static ByteRange pack(Runs& runs, std::int64_t& length);
  /// Returns where it starts in `owned`.
  std::int64_t add_to_batch(const Matrix& matrix);
  void collect(WorldState& world, const std::vector<at::Tensor>& gradients,
               const at::Tensor& owned) const;
  void hand_back(WorldState& world, const std::vector<at::Tensor>& gradients,
                 const at::Tensor& owned) const;

  std::vector<Batch> batches_;
  std::int64_t owned_length_ = 0;
  std::int64_t held_length_ = 0;
  std::int64_t staged_length_ = 0;
  /// Between the gradients and `owned`.
  Runs staying_;
  /// From the gradients to `held`, and back. Results also come from the other shard groups.
  Runs sent_;
  Runs returned_;
  /// Between `owned` and `staged`.
  Runs staged_;
  /// Whether any rank has something to send.
  bool travels_ = false;
  Ranges out_;
  Ranges back_;
};

}  // namespace tandem::detail
