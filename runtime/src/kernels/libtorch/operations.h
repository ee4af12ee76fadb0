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
void muon_momentum(const UpdateOperands& on, const SgdSettings& settings);
void round_to_bf16(const at::Tensor& from, const at::Tensor& to, bool adds, const RandomBits& bits);

// The experts', in experts.cpp.
Routes route(const at::Tensor& logits, std::int64_t top_k, bool normalizes);
at::Tensor route_backward(const at::Tensor& logits, const Routes& routes, bool normalizes,
                          const at::Tensor& d_weights, const at::Tensor& d_logits);
SortedChoices sort_choices(const at::Tensor& experts, const ExpertRanges& groups);
at::Tensor dispatch(const at::Tensor& x, const at::Tensor& rows, std::int64_t count);
at::Tensor combine(const at::Tensor& x, const at::Tensor& rows, const at::Tensor& base);
at::Tensor expert_gate(const ExpertGateOperands& in);
at::Tensor expert_gate_backward(const ExpertGateOperands& in, const at::Tensor& dy,
                                const at::Tensor& d_weights);
void store_expert_gradient(const at::Tensor& gradient, const at::Tensor& ends,
                           const Destination& to);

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
