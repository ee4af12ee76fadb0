// The table, and the launches of norm.cu, gate.cu and cross_entropy.cu.
#include <ATen/ATen.h>

#include <algorithm>

#include "kernels/cuda/launch.h"
#include "kernels/table.h"

namespace tandem::detail::kernels {
namespace gpu {

at::Tensor gain_parts(const Destination& d_gain, Index blocks, Index width) {
  return d_gain.place.defined() ? at::empty({blocks, width}, d_gain.place.options()) : at::Tensor();
}

void sum_gain_parts(const at::Tensor& parts, const Destination& d_gain, const at::Tensor& like) {
  if (!parts.defined()) return;
  const Index width = d_gain.place.numel();
  const Index rows = parts.numel() / std::max<Index>(width, 1);
  launch({"norm", "column_sums"}, like,
         {divide_up(width, kWarp), 1, threads_for(rows * kWarp / 2, kMostThreads)},
         cuda::ColumnSumArguments{address<float>(parts), d_gain.place.data_ptr<float>(), rows,
                                  width, d_gain.adds});
}

namespace {

struct NormBlock {
  NormBlock(const at::Tensor& x, bool aligned)
      : keeps_row(aligned && vectors_in(x.size(-1), x) <= kMostThreads),
        threads(threads_for(vectors_in(x.size(-1), x), keeps_row ? kMostThreads : kUsualThreads)) {}

  bool keeps_row;
  int threads;
};

at::Tensor norm(const NormOperands& in, const at::Tensor& branch, const at::Tensor& sum,
                const at::Tensor& amax) {
  const auto x = dense(in.x), other = dense(branch), gain = dense(in.gain);
  auto y = at::empty(x.sizes(), x.options());
  cuda::NormArguments a{.x = address(x),
                        .branch = address(other),
                        .sum = address(sum),
                        .gain = gain.const_data_ptr(),
                        .y = address(y),
                        .rows = count_rows(x),
                        .width = x.size(-1),
                        .eps = static_cast<float>(in.eps),
                        .gain_offset = static_cast<float>(in.gain_offset),
                        .amax = address<float>(amax)};
  a.aligned = are_aligned({a.x, a.branch, a.sum, a.gain, a.y}, a.width, x);
  const NormBlock block(x, a.aligned);
  launch({"norm", block.keeps_row ? "norm" : "norm_general"}, x,
         for_amax({a.rows, 1, block.threads}, amax), a);
  return y;
}

InputGradient norm_backward(const NormOperands& in, const at::Tensor& dy,
                            const at::Tensor& d_stream, const Destination& d_gain, bool recomputes,
                            const at::Tensor& amax) {
  const auto x = dense(in.x), gain = dense(in.gain), gradient = dense(dy), other = dense(d_stream);
  const auto dx = at::empty(x.sizes(), x.options());
  cuda::NormBackwardArguments a{.x = address(x),
                                .gain = gain.const_data_ptr(),
                                .dy = address(gradient),
                                .d_stream = address(other),
                                .dx = address(dx),
                                .rows = count_rows(x),
                                .width = x.size(-1),
                                .eps = static_cast<float>(in.eps),
                                .recomputes = recomputes,
                                .gain_offset = static_cast<float>(in.gain_offset),
                                .amax = address<float>(amax)};
  a.aligned = are_aligned({a.x, a.gain, a.dy, a.d_stream, a.dx}, a.width, x);
  const NormBlock block(x, a.aligned);
  const Index blocks = std::min(a.rows, resident_blocks(x, block.threads));
  const auto parts = gain_parts(d_gain, blocks, a.width);
  a.d_gain_parts = address<float>(parts);
  launch({"norm", block.keeps_row ? "norm_backward" : "norm_backward_general"}, x,
         {blocks, 1, block.threads}, a);
  sum_gain_parts(parts, d_gain, x);
  return {dx, recomputes ? gradient : at::Tensor()};
}

/// The kernels for one direction of one activation.
struct GateKernels {
  const char* plain;
  const char* with_amax;
};

void launch_gate(GateKernels kernels, const at::Tensor& x, const at::Tensor& y,
                 const at::Tensor& dx, bool recomputes, const at::Tensor& amax) {
  cuda::GateArguments a{address(x), address(y), address(dx), count_rows(y), y.size(-1), recomputes};
  a.aligned = are_aligned({a.x, a.y, a.dx}, a.width, x);
  a.amax = address<float>(amax);
  const Index vectors = vectors_in(a.width, x);
  const int threads = threads_for(vectors, kUsualThreads);
  launch({"gate", amax.defined() ? kernels.with_amax : kernels.plain}, x,
         for_amax({a.rows, divide_up(vectors, threads), threads}, amax), a);
}

at::Tensor gate(GateKernels kernels, const at::Tensor& x, const at::Tensor& amax) {
  auto sizes = x.sizes().vec();
  sizes.back() /= 2;
  auto y = at::empty(sizes, x.options());
  launch_gate(kernels, dense(x), y, {}, false, amax);
  return y;
}

InputGradient gate_backward(GateKernels kernels, const at::Tensor& x, const at::Tensor& dy,
                            bool recomputes, const at::Tensor& amax) {
  const auto gradient = dense(dy);
  const auto dx = at::empty(x.sizes(), x.options());
  launch_gate(kernels, dense(x), gradient, dx, recomputes, amax);
  return {dx, recomputes ? gradient : at::Tensor()};
}

at::Tensor swiglu(const at::Tensor& x, const at::Tensor& amax) {
  return gate({"swiglu", "swiglu_amax"}, x, amax);
}

InputGradient swiglu_backward(const at::Tensor& x, const at::Tensor& dy, bool recomputes,
                              const at::Tensor& amax) {
  return gate_backward({"swiglu_backward", "swiglu_backward_amax"}, x, dy, recomputes, amax);
}

at::Tensor geglu(const at::Tensor& x, const at::Tensor& amax) {
  return gate({"geglu", "geglu_amax"}, x, amax);
}

InputGradient geglu_backward(const at::Tensor& x, const at::Tensor& dy, bool recomputes,
                             const at::Tensor& amax) {
  return gate_backward({"geglu_backward", "geglu_backward_amax"}, x, dy, recomputes, amax);
}

void cross_entropy(const at::Tensor& logits, const at::Tensor& targets, std::int64_t ignore_index,
                   const at::Tensor& scales, const at::Tensor& losses,
                   const LogitTransform& transform) {
  cuda::CrossEntropyArguments a{.logits = address(logits),
                                .targets = address<Index>(targets),
                                .scales = address<float>(scales),
                                .losses = address<float>(losses),
                                .rows = logits.size(0),
                                .classes = logits.size(1),
                                .row_stride = logits.stride(0),
                                .ignore_index = ignore_index,
                                .logit_scale = static_cast<float>(transform.scale),
                                .cap = static_cast<float>(transform.cap)};
  a.aligned = are_aligned({a.logits}, a.row_stride, logits);
  const char* name = transform.is_identity() ? "cross_entropy" : "cross_entropy_scaled";
  launch({"cross_entropy", name}, logits,
         {a.rows, 1, threads_for(vectors_in(a.classes, logits), kMostThreads)}, a);
}

}  // namespace
}  // namespace gpu

const Table& cuda_table() {
  static constexpr Table kTable = {gpu::norm,
                                   gpu::norm_backward,
                                   gpu::swiglu,
                                   gpu::swiglu_backward,
                                   gpu::geglu,
                                   gpu::geglu_backward,
                                   gpu::rotary,
                                   gpu::qk_norm,
                                   gpu::qk_norm_backward,
                                   gpu::cross_entropy,
                                   gpu::squared_norm,
                                   gpu::adamw,
                                   gpu::sgd,
                                   gpu::muon_momentum,
                                   gpu::round_to_bf16,
                                   gpu::raise_amax,
                                   gpu::to_fp8,
                                   gpu::transpose_fp8,
                                   gpu::raise_amaxes,
                                   gpu::slices_to_fp8,
                                   gpu::route,
                                   gpu::route_backward,
                                   gpu::sort_choices,
                                   gpu::dispatch,
                                   gpu::combine,
                                   gpu::expert_gate,
                                   gpu::expert_gate_backward,
                                   gpu::store_expert_gradient};
  return kTable;
}

}  // namespace tandem::detail::kernels
