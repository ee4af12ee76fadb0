#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>

namespace tandem::detail {

/// What a program can do with a parameter or a slice without calling the engine.
enum class TensorUse : std::uint8_t {
  kOperand,  // of a differentiable operator, with gradients on or off, but not in inference mode
  kGrad,     // grad(), as in clip_grad_norm_ and an optimizer's step()
  kMutableGrad,  // mutable_grad(), as in zero_grad()
  kAccumulation  // autograd adds to its gradient
};

/// Has `observer` called before each such use of a leaf. It may throw. The leaf keeps its hooks.
void observe_uses(const at::Tensor& leaf, std::function<void(TensorUse)> observer);

}  // namespace tandem::detail
