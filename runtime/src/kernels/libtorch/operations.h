#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "kernels/table.h"

// What this folder's files share.
namespace tandem::detail::kernels::libtorch {

/// The elements to work on at a time. On the CPU, the temporaries stay too small for a run's memory
/// to show them.
inline std::int64_t piece_length(const at::Tensor& like) {
  return like.is_cpu() ? 1 << 13 : 1 << 22;
}

// The table's operations of the update, in update.cpp.
at::Tensor squared_norm(at::TensorList gradients);
void adamw(const UpdateOperands& on, const AdamWSettings& settings);
void sgd(const UpdateOperands& on, const SgdSettings& settings);
void round_to_bf16(const at::Tensor& from, const at::Tensor& to, bool adds, const RandomBits& bits);

// Those for FP8, in fp8.cpp. The first takes any dtype.
void raise_amax(const at::Tensor& x, const at::Tensor& amax);
Fp8Copies to_fp8(const at::Tensor& x, const at::Tensor& amax, bool straight, bool transposed);
at::Tensor transpose_fp8(const at::Tensor& x);
void raise_amaxes(const Fp8Slices& slices);
void slices_to_fp8(const Fp8Slices& slices);

inline at::Tensor with_amax(at::Tensor x, const at::Tensor& amax) {
  raise_amax(x, amax);
  return x;
}

}  // namespace tandem::detail::kernels::libtorch
