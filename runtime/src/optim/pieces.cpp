#include "optim/pieces.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <exception>
#include <string>
#include <utility>

#include "optim/named_state.h"
#include "schedule/layout.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

template <typename Function>
SlicePiece with_each_tensor(SlicePiece piece, const Function& function) {
  auto& tensors = piece.tensors;
  tensors.weights = function(tensors.weights);
  tensors.gradient = function(tensors.gradient);
  for (auto& state : tensors.state) {
    if (state.defined()) state = function(state);
  }
  return piece;
}

bool has_bf16_kernel(const Optimizer& optimizer) {
  return dynamic_cast<const AdamW*>(&optimizer) != nullptr ||
         dynamic_cast<const SGD*>(&optimizer) != nullptr ||
         optimizer.placement().preconditioner != nullptr;
}

Error bypassed_pieces(const Optimizer& optimizer, const std::string& fault) {
  return Error(
      "[step] the update of ", optimizer.schema().algorithm, " ", fault,
      ". With offloading or a bf16 state it must call slices_to_update for each group, and "
      "change only what that returns, not the tensors of param_groups()");
}

void call_update(Optimizer& optimizer, std::vector<SlicePiece> pieces, const UpdateStep& step) {
  auto& placement = optimizer.placement();
  const auto forget = c10::make_scope_exit([&] { placement.pieces.clear(); });
  placement.step_key = step.step_key;
  for (auto& piece : pieces) {
    auto& steps = piece.tensors.steps;
    if (!piece.is_last && steps.defined()) {
      if (!placement.spare_steps.defined()) placement.spare_steps = at::empty_like(steps);
      steps = placement.spare_steps.copy_(steps);
    }
    const void* slice = piece.slice;
    placement.pieces.emplace(slice, std::move(piece));
  }
  if (step.pass == UpdatePass::kAccumulate) {
    const auto& group = optimizer.param_groups().front();
    return placement.preconditioner->accumulate(
        group, fused_operands(optimizer, group, step.divisor, step.skip));
  }
  const auto was_taken = [](const auto& each) { return each.second.was_taken; };
  try {
    optimizer.update(step.divisor, step.skip);
  } catch (const c10::Error& error) {
    // On a GPU, libtorch refuses to combine an offloaded slice with its gradient.
    if (std::ranges::any_of(placement.pieces, was_taken)) throw;
    std::throw_with_nested(bypassed_pieces(
        optimizer, concat("failed before it asked for a slice: ", error.what_without_backtrace())));
  }
  // Only an update that skips may leave pieces, so no other waits for the device here.
  if (!std::ranges::all_of(placement.pieces, was_taken) && step.skip.item<float>() == 0)
    throw bypassed_pieces(optimizer, "did not ask for all its slices");
}

// It rounds with the bits that a fused kernel would use.
void update_in_fp32(Optimizer& optimizer, const std::vector<SlicePiece>& pieces,
                    const UpdateStep& step) {
  std::vector<SlicePiece> copies;
  copies.reserve(pieces.size());
  for (const auto& piece : pieces) {
    copies.push_back(
        with_each_tensor(piece, [](const at::Tensor& each) { return each.to(at::kFloat); }));
  }
  call_update(optimizer, copies, step);

  const auto round = kernels::table_for(pieces.front().tensors.weights).round_to_bf16;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    const auto& from = copies[i].tensors;
    const auto& to = pieces[i].tensors;
    kernels::RandomBits bits{kernels::mix_keys(step.step_key, pieces[i].origin.key),
                             pieces[i].origin.first};
    round(from.weights, to.weights, false, bits);
    for (std::size_t index = 0; index < to.state.size(); ++index) {
      ++bits.tensor;
      if (to.state[index].defined()) round(from.state[index], to.state[index], false, bits);
    }
  }
}

}  // namespace

SlicePiece SlicePiece::narrow(std::int64_t start, std::int64_t length) const {
  auto part = with_each_tensor(
      *this, [&](const at::Tensor& each) { return each.narrow(0, start, length); });
  part.origin.first += start;
  part.is_last = is_last && start + length == tensors.weights.numel();
  return part;
}

void update_pieces(Optimizer& optimizer, std::vector<SlicePiece> pieces, const UpdateStep& step) {
  if (pieces.empty()) return;
  if (pieces.front().tensors.weights.scalar_type() == at::kFloat || has_bf16_kernel(optimizer))
    return call_update(optimizer, std::move(pieces), step);

  // A batch ends with a piece that is cut, so the one that is cut already must come last.
  std::ranges::stable_partition(pieces, &SlicePiece::is_last);
  std::vector<SlicePiece> batch;
  std::int64_t room = step.most_widened;
  for (const auto& piece : pieces) {
    const auto count = piece.tensors.weights.numel();
    for (std::int64_t start = 0; start < count;) {
      const auto length = std::min(room, count - start);
      batch.push_back(piece.narrow(start, length));
      start += length;
      room -= round_up(length, kAlignment);
      if (room > 0) continue;
      update_in_fp32(optimizer, std::exchange(batch, {}), step);
      room = step.most_widened;
    }
  }
  if (!batch.empty()) update_in_fp32(optimizer, batch, step);
}

std::vector<SlicePiece> pieces_to_update(Optimizer& optimizer,
                                         const torch::optim::OptimizerParamGroup& group) {
  auto& all = optimizer.placement().pieces;
  if (all.empty()) return slices_with_state(optimizer, group);
  std::vector<SlicePiece> pieces;
  for (const auto& slice : group.params()) {
    const auto found = all.find(slice.unsafeGetTensorImpl());
    if (found == all.end()) continue;
    found->second.was_taken = true;
    pieces.push_back(found->second);
  }
  return pieces;
}

kernels::UpdateOperands fused_operands(Optimizer& optimizer,
                                       const torch::optim::OptimizerParamGroup& group,
                                       const at::Tensor& divisor, const at::Tensor& skip) {
  return fused_operands(optimizer, pieces_to_update(optimizer, group), divisor, skip);
}

kernels::UpdateOperands fused_operands(const Optimizer& optimizer,
                                       const std::vector<SlicePiece>& pieces,
                                       const at::Tensor& divisor, const at::Tensor& skip) {
  kernels::UpdateOperands operands{
      .divisor = divisor, .skip = skip, .step_key = optimizer.placement().step_key};
  for (const auto& piece : pieces) {
    const auto& [weights, gradient, state, steps] = piece.tensors;
    operands.weights.push_back(weights);
    operands.gradients.push_back(gradient);
    if (steps.defined()) operands.steps.push_back(steps);
    for (std::size_t i = 0; i < state.size(); ++i) {
      if (state[i].defined()) operands.state[i].push_back(state[i]);
    }
    if (weights.scalar_type() == at::kBFloat16) operands.origins.push_back(piece.origin);
  }
  return operands;
}

}  // namespace tandem::detail
