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
