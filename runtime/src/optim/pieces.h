#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "kernels/table.h"
#include "optim/placement.h"
#include "tandem/optim.h"

// Updates of some pieces of an optimizer's slices at a time.
namespace tandem::detail {

/// What runs on the pieces.
enum class UpdatePass : std::uint8_t {
  /// `Preconditioner::accumulate`, which needs no weights.
  kAccumulate,
  /// `Optimizer::update`.
  kUpdate,
};

/// What all pieces of a step's update share.
struct UpdateStep {
  /// As for `Optimizer::update`.
  at::Tensor divisor;
  at::Tensor skip;
  /// As in `kernels::UpdateOperands`.
  std::uint64_t step_key = 0;
  /// The most elements of bf16 slices that are copied to fp32 at once; a multiple of 64.
  std::int64_t most_widened = 0;
  UpdatePass pass = UpdatePass::kUpdate;
};

/// Runs the optimizer on `pieces`, which are on the device and of distinct slices. All but one of
/// them are their slice's last, and a slice's pieces come in order.
void update_pieces(Optimizer& optimizer, std::vector<SlicePiece> pieces, const UpdateStep& step);

/// What the running `update` is for in `group`: pieces, or else all of `slices_with_state`.
std::vector<SlicePiece> pieces_to_update(Optimizer& optimizer,
                                         const torch::optim::OptimizerParamGroup& group);
/// The same for a fused kernel, which takes them in their own dtype.
kernels::UpdateOperands fused_operands(Optimizer& optimizer,
                                       const torch::optim::OptimizerParamGroup& group,
                                       const at::Tensor& divisor, const at::Tensor& skip);
/// For some of those pieces.
kernels::UpdateOperands fused_operands(const Optimizer& optimizer,
                                       const std::vector<SlicePiece>& pieces,
                                       const at::Tensor& divisor, const at::Tensor& skip);

}  // namespace tandem::detail
