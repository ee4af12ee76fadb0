#include "optim/named_state.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <utility>

#include "device/host_memory.h"

namespace tandem::detail {
namespace {

/// What an Optimizer keeps for one slice in `state()`.
struct NamedState final : torch::optim::OptimizerParamState {
  explicit NamedState(SliceState initial) : slice(std::move(initial)) {}
  std::unique_ptr<OptimizerParamState> clone() const override {
    return std::make_unique<NamedState>(slice);
  }

  SliceState slice;
};

// For each of `state_names`, whether the group needs it.
std::vector<bool> needed_state(const Optimizer& optimizer,
                               const torch::optim::OptimizerParamGroup& group) {
  std::vector<bool> needed(optimizer.schema().state.size(), true);
  for (const auto& name : optimizer.schema().optional_state)
    needed.push_back(optimizer.needs_state(name, group.options()));
  return needed;
}

at::TensorOptions step_count_options(const at::Tensor& slice) {
  const auto* host = HostMemory::owner_of(slice);
  return at::dtype(at::kFloat).device(host != nullptr ? host->device() : slice.device());
}

at::Tensor make_state_tensor(const Optimizer& optimizer, const at::Tensor& slice, std::size_t index,
                             bool zeroed) {
  if (is_offloaded(slice)) return optimizer.placement().host_state.take({slice, index}, zeroed);
  return zeroed ? at::zeros_like(slice) : at::empty_like(slice);
}

}  // namespace

void reserve_host_state(Optimizer& optimizer, bool optional_too) {
  std::vector<HostState::Request> requests;
  for (const auto& group : optimizer.param_groups()) {
    const auto needed = optional_too ? needed_state(optimizer, group)
                                     : std::vector<bool>(optimizer.schema().state.size(), true);
    for (const auto& slice : group.params()) {
      if (!is_offloaded(slice) || !slice.requires_grad()) continue;
      for (std::size_t i = 0; i < needed.size(); ++i) {
        if (needed[i]) requests.push_back({slice, i});
      }
    }
  }
  optimizer.placement().host_state.reserve(std::move(requests));
}

std::vector<SlicePiece> slices_with_state(Optimizer& optimizer,
                                          const torch::optim::OptimizerParamGroup& group) {
  const bool counts_steps = optimizer.schema().counts_steps;
  const auto needed = needed_state(optimizer, group);
  const bool has_state = counts_steps || std::ranges::count(needed, true) > 0;

  std::vector<SlicePiece> slices;
  for (const auto& weights : group.params()) {
    if (!weights.grad().defined() || weights.numel() == 0) continue;
    slices.push_back(
        {.slice = weights.unsafeGetTensorImpl(),
         .tensors = {weights, weights.grad(), std::vector<at::Tensor>(needed.size())}});
    if (!has_state) continue;
    auto& slice = slices.back().tensors;
    auto& entry = optimizer.state()[weights.unsafeGetTensorImpl()];
    if (!entry) entry = std::make_unique<NamedState>(SliceState{slice.state});
    auto& [tensors, steps] = dynamic_cast<NamedState&>(*entry).slice;
    if (counts_steps && !steps.defined()) steps = at::zeros({}, step_count_options(weights));
    slice.steps = steps;
    for (std::size_t i = 0; i < needed.size(); ++i) {
      if (!needed[i]) continue;
      if (!tensors[i].defined()) tensors[i] = make_state_tensor(optimizer, weights, i, true);
      slice.state[i] = tensors[i];
    }
  }
  return slices;
}

StateCodec named_state_codec(const Optimizer& optimizer) {
  StateCodec codec{.schema = optimizer.schema()};
  codec.needs_state = std::bind_front(&Optimizer::needs_state, &optimizer);
  codec.read = [](torch::optim::OptimizerParamState& state) {
    return dynamic_cast<NamedState&>(state).slice;
  };
  codec.allocate = [&optimizer](const at::Tensor& slice, std::size_t index) {
    return make_state_tensor(optimizer, slice, index, false);
  };
  codec.make = [](SliceState state, const at::Tensor& slice) {
    if (state.steps.defined()) state.steps = state.steps.to(step_count_options(slice));
    return std::make_unique<NamedState>(std::move(state));
  };
  return codec;
}

}  // namespace tandem::detail
