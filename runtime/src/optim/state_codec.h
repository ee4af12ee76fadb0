#pragma once

#include <torch/optim/optimizer.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tandem/optim.h"

namespace tandem::detail {

/// An optimizer's state for one slice, in the order of its schema. Absent parts are undefined.
struct SliceState {
  std::vector<at::Tensor> tensors;
  at::Tensor steps;
};

/// Converts between an optimizer's own state objects and named tensors, for checkpoints.
struct StateCodec {
  OptimizerSchema schema;
  /// As `Optimizer::needs_state`.
  std::function<bool(const std::string&, const torch::optim::OptimizerOptions&)> needs_state;
  std::function<SliceState(torch::optim::OptimizerParamState&)> read;
  /// Memory to fill for one of a slice's state tensors, by its index in `state_names`. That of an
  /// offloaded slice is the pinned memory that the optimizer has for it, with whatever it holds.
  std::function<at::Tensor(const at::Tensor& slice, std::size_t index)> allocate;
  /// Keeps the tensors, which are from `allocate`. The step count may be anywhere, in any dtype.
  std::function<std::unique_ptr<torch::optim::OptimizerParamState>(const SliceState&,
                                                                   const at::Tensor& slice)>
      make;
  /// The optimizer makes its state in its constructor, and cannot step without any.
  bool always_has_state = false;
};

/// The schema's `state`, then its `optional_state`.
std::vector<std::string> state_names(const OptimizerSchema& schema);

/// Empty for an optimizer that is neither a `tandem::Optimizer` nor an element-wise one of
/// libtorch's. The optimizer must outlive the result.
std::optional<StateCodec> state_codec(const torch::optim::Optimizer& optimizer);

}  // namespace tandem::detail
