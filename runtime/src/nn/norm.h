#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "kernels/table.h"

// What the layers that begin with an RMS norm share.
namespace tandem::detail {

void check_gain(const char* call, const at::Tensor& gain, std::int64_t width);
/// Throws unless `branch` is undefined, or shaped like the stream `x`.
void check_branch(const char* call, const at::Tensor& x, const at::Tensor& branch);

struct NormGradients {
  at::Tensor dx;
  /// As autograd is to get it.
  at::Tensor d_gain;
  /// As `InputGradient::y`.
  at::Tensor y;
};

/// The table's `norm_backward`, for a running node whose first input is the norm's.
NormGradients norm_gradients(const kernels::NormOperands& in, const at::Tensor& dy,
                             const at::Tensor& d_stream, bool needs_gain, bool recomputes);

}  // namespace tandem::detail
