#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "kernels/table.h"
#include "optim/host_state.h"
#include "tandem/optim.h"

namespace tandem::detail {

/// A range of one slice, with its gradient and its state.
struct SlicePiece {
  /// Elements [start, start + length) of this piece.
  SlicePiece narrow(std::int64_t start, std::int64_t length) const;

  /// Identifies the slice.
  const void* slice = nullptr;
  OptimizerSlice tensors;
  kernels::SliceOrigin origin;
  /// Whether it ends where the slice does. Only that piece counts the step.
  bool is_last = true;
  /// Whether the running `update` has asked for it.
  bool was_taken = false;
};

/// What a `tandem::Optimizer` knows of where its slices are.
struct OptimizerPlacement {
  HostState host_state;
  /// While `update` runs on pieces: those, by their slice.
  std::unordered_map<const void*, SlicePiece> pieces;
  std::uint64_t step_key = 0;
  /// The step count of a piece that is not the last. Its address stays, so that the kernels can
  /// keep their tables.
  at::Tensor spare_steps;
};

}  // namespace tandem::detail
