#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function_hook.h>

#include <optional>

#include "engine/parameter.h"

namespace tandem::detail {

/// What tandem/freeze.h has been told of a parameter. It is a hook only so that the tensor carries
/// it, and frees it.
struct Declaration : torch::autograd::PostAccumulateGradHook {
  void operator()(const at::Tensor& /*tensor*/) override {}

  bool frozen = false;
  std::optional<Adapter> adapter;
};

/// Null if there is none.
Declaration* declaration_of(const at::Tensor& tensor);

}  // namespace tandem::detail
