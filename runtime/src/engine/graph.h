#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "tandem/detail/call.h"

// How the engine runs an autograd graph, and what it learns by reading it first.
namespace tandem::detail {

/// The sequence numbers [begin, end) of the autograd nodes that a call made. The last is its gate,
/// if it is `gated`.
struct CallSpan {
  std::uint64_t begin;
  std::uint64_t end;
  bool gated;
  const Unit* unit;
};

struct PlannedGate {
  Unit* unit;
  PassDriver* driver;
};

/// The gates that a backward from `loss` will run, in that order, other engines' included.
/// Throws if one of them is unusable, or if backward would reach a slice, or enter a call without
/// passing its gate.
std::vector<PlannedGate> plan_backward(const at::Tensor& loss, const PassDriver& driver);

/// On the calling thread, autograd runs nodes strictly in the reverse of their creation.
void backward_on_this_thread(const at::Tensor& loss, const at::Tensor& gradient);

/// Those of `inputs` that gradients from `outputs` can reach, with undefined tensors for the
/// others.
Tensors reached_inputs(const Tensors& inputs, const std::vector<at::Tensor*>& outputs,
                       std::uint64_t first_node);

/// Whether gradients from `outputs` can reach anything but `inputs` and the parameters of `unit`.
/// `first_node` is the sequence number at which the call began.
bool has_hidden_inputs(const Unit& unit, const Tensors& inputs,
                       const std::vector<at::Tensor*>& outputs, std::uint64_t first_node);

}  // namespace tandem::detail
