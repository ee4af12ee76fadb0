#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <string>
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

class WorldState;

/// For an optimizer whose first group is not updated element by element. Before `update`, the
/// engine has it replace that group's gradients with directions, in two stages. Only the first
/// uses the group's state, and only `update` its weights, so each passes through the device once.
class Preconditioner {
 public:
  using ParamGroup = torch::optim::OptimizerParamGroup;

  virtual ~Preconditioner() = default;
  /// Precedes the stages. Returns what the ranks must agree on for them, as a line.
  virtual std::string prepare(const ParamGroup& group) = 0;
  /// Element by element, on some pieces of the slices at a time. It must not read their weights.
  virtual void accumulate(const ParamGroup& group,
                          const kernels::UpdateOperands& operands) const = 0;
  /// On whole gradients. All ranks call it, also in a step that is skipped.
  virtual void transform(WorldState& world) const = 0;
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
  /// Null if all of the update works element by element.
  std::unique_ptr<Preconditioner> preconditioner;
};

}  // namespace tandem::detail
