#pragma once

#include <ATen/ops/empty.h>

#include "kernels/cuda/arguments.h"
#include "kernels/table.h"
#include "schedule/fp8_rule.h"

// The shapes of Fp8Copies, for every implementation.
namespace tandem::detail::kernels {

static_assert(cuda::kFp8Multiple == kFp8Multiple);

inline at::Tensor empty_transposed(const at::Tensor& x, at::ScalarType dtype) {
  TORCH_INTERNAL_ASSERT(x.dim() == 2 && x.size(1) % cuda::kFp8Multiple == 0, x.sizes());
  return at::empty({x.size(1), padded_for_fp8(x.size(0))}, x.options().dtype(dtype));
}

inline Fp8Copies empty_copies(const at::Tensor& x, bool straight, bool transposed) {
  constexpr auto kFp8 = at::kFloat8_e4m3fn;
  TORCH_INTERNAL_ASSERT(x.dim() == 2 && x.size(1) % cuda::kFp8Multiple == 0, x.sizes());
  return {straight ? at::empty(x.sizes(), x.options().dtype(kFp8)) : at::Tensor(),
          transposed ? empty_transposed(x, kFp8) : at::Tensor(),
          at::empty({}, x.options().dtype(at::kFloat))};
}

}  // namespace tandem::detail::kernels
