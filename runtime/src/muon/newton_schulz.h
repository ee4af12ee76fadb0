#pragma once

#include <ATen/core/Tensor.h>

namespace tandem::detail {

struct NewtonSchulzSettings {
  int steps;
  double eps;
};

/// Orthogonalises each of `matrices`, which is contiguous bf16 of [count, rows, columns], in place.
/// It rounds where torch.optim.Muon does.
void newton_schulz(const at::Tensor& matrices, const NewtonSchulzSettings& settings);

}  // namespace tandem::detail
