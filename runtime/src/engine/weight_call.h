#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

namespace tandem::detail {

/// Runs `compute`, which reads `weight` and `inputs`. If the weight is in a unit and is not bound,
/// that is a call of the unit, which all ranks make. Such a call is never recomputed.
at::Tensor call_with_weight(const at::Tensor& weight, std::vector<at::Tensor> inputs,
                            const std::function<at::Tensor()>& compute);

}  // namespace tandem::detail
