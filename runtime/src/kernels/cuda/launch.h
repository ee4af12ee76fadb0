#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <cstdint>

#include "device/device.h"
#include "kernels/cuda/gpu.h"
#include "kernels/table.h"

// What the launches of this folder's kernels share.
namespace tandem::detail::kernels::gpu {

using cuda::Grid;
using cuda::Index;
using cuda::Kernel;
using cuda::kMostThreads;
using cuda::kUsualThreads;
using cuda::kWarp;

inline Index divide_up(Index value, Index divisor) { return (value + divisor - 1) / divisor; }

inline cuda::Gpu& gpu_of(const at::Tensor& x) { return cuda::Gpu::at(gpu_index(x.device())); }

/// On the device's current stream.
template <typename Arguments>
void launch(Kernel kernel, cuda::Format format, c10::Device device, Grid grid,
            Arguments arguments) {
  static_assert(sizeof(Arguments) <= 4096, "more would need a newer driver and GPU");
  const c10::DeviceGuard guard(device);
  cuda::Gpu::at(gpu_index(device)).launch(kernel, format, grid, &arguments, compute_stream(device));
}

/// In the format of `like`, on its device.
template <typename Arguments>
void launch(Kernel kernel, const at::Tensor& like, Grid grid, const Arguments& arguments) {
  auto format = cuda::Format::kFp32;
  if (like.scalar_type() == at::kBFloat16) format = cuda::Format::kBf16;
  if (like.scalar_type() == at::kHalf) format = cuda::Format::kFp16;
  launch(kernel, format, like.device(), grid, arguments);
}

inline at::Tensor dense(const at::Tensor& x) { return x.defined() ? x.contiguous() : x; }

template <typename T = void>
T* address(const at::Tensor& x) {
  return x.defined() ? static_cast<T*>(x.data_ptr()) : nullptr;
}

inline Index count_rows(const at::Tensor& x) { return x.numel() / std::max<Index>(x.size(-1), 1); }

inline Index vectors_in(Index elements, const at::Tensor& like) {
  return divide_up(elements * like.element_size(), cuda::kVectorBytes);
}

/// Whether these addresses, and any steps of `stride` elements from them, are those of vectors.
inline bool are_aligned(std::initializer_list<const void*> addresses, Index stride,
                        const at::Tensor& like) {
  auto bits = static_cast<std::uintptr_t>(stride * like.element_size());
  for (const void* each : addresses) bits |= reinterpret_cast<std::uintptr_t>(each);
  return bits % cuda::kVectorBytes == 0;
}

/// `x`, or a copy if its rows are not made of whole vectors.
inline at::Tensor in_vectors(const at::Tensor& x) {
  if (!x.defined()) return x;
  Index strides = 0;
  for (Index dim = 0; dim + 1 < x.dim(); ++dim) strides |= x.size(dim) > 1 ? x.stride(dim) : 0;
  const bool fits = x.stride(-1) == 1 && are_aligned({x.const_data_ptr()}, strides, x);
  return fits ? x : x.clone(at::MemoryFormat::Contiguous);
}

/// Whole warps, which get through `items` in as few rounds as `most` threads would.
inline int threads_for(Index items, int most) {
  const Index rounds = std::max<Index>(divide_up(items, most), 1);
  return static_cast<int>(std::max<Index>(divide_up(items, rounds * kWarp), 1)) * kWarp;
}

/// How many blocks of this size run at once, with up to 64 registers a thread.
inline Index resident_blocks(const at::Tensor& like, int threads) {
  return Index{gpu_of(like).multiprocessors()} * (kMostThreads / threads);
}

/// Each block ends with an atomic on the one amax, so with one there are fewer, which loop along x.
inline Grid for_amax(Grid grid, const at::Tensor& amax) {
  constexpr Index kRounds = 8;
  if (!amax.defined() || grid.y == 0) return grid;
  grid.x = std::min(grid.x, divide_up(kRounds * resident_blocks(amax, grid.threads), grid.y));
  return grid;
}

/// Room for the blocks' parts of a gain's gradient, if that is wanted.
at::Tensor gain_parts(const Destination& d_gain, Index blocks, Index width);
/// Sums them into the gradient, which may be a whole number of times narrower than they are.
void sum_gain_parts(const at::Tensor& parts, const Destination& d_gain, const at::Tensor& like);

// The table's operations on heads, in heads.cpp.
void rotary(at::TensorList from, const at::Tensor& cos, const at::Tensor& sin, bool backward,
            at::TensorList to, const at::Tensor& amax);
Tensors qk_norm(const QkNormOperands& in);
at::Tensor qk_norm_backward(const QkNormOperands& in, at::TensorList gradients,
                            const std::array<Destination, 2>& d_gains, const at::Tensor& amax);

// Those of the update, in update.cpp.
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

// Those for FP8, in fp8.cpp.
void raise_amax(const at::Tensor& x, const at::Tensor& amax);
Fp8Copies to_fp8(const at::Tensor& x, const at::Tensor& amax, bool straight, bool transposed);
at::Tensor transpose_fp8(const at::Tensor& x);
void raise_amaxes(const Fp8Slices& slices);
void slices_to_fp8(const Fp8Slices& slices);

}  // namespace tandem::detail::kernels::gpu
