#include "kernels/trials.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <string_view>

#include "device/device.h"
#include "kernels/cuda/gpu.h"
#include "kernels/trials/makers.h"
#include "tandem/error.h"

namespace tandem::detail::kernels {
namespace {

template <auto kEntry>
void copy(Table& to, const Table& from) {
  to.*kEntry = from.*kEntry;
}

// Results in half precision are rounded up to three times: a sum, the scale that follows from it,
// and the result. fp32's own errors, in sums of thousands and in fast exponentials, stay under 2e-6
// of a tensor's largest value.
bool is_close(const at::Tensor& actual, const at::Tensor& expected) {
  const auto dtype = actual.scalar_type();
  const double rounding = dtype == at::kBFloat16 ? 0x1p-8 : dtype == at::kHalf ? 0x1p-11 : 0x1p-24;
  const auto exact = expected.to(at::kDouble);
  const double least = dtype == at::kHalf ? 0x1p-24 : 0x1p-126;
  return actual.sizes() == exact.sizes() &&
         actual.to(at::kCPU, at::kDouble)
             .allclose(exact, 3 * rounding, least + (1e-5 * exact.abs().max().item<double>()));
}

bool has_same_bits(const at::Tensor& actual, const at::Tensor& expected) {
  const auto bytes = [](const at::Tensor& x) { return x.reshape(-1).view(at::kByte).cpu(); };
  return actual.sizes() == expected.sizes() && bytes(actual).equal(bytes(expected));
}

}  // namespace

bool Operation::runs_on(c10::Device device) const {
  return dtypes != Dtypes::kBf16WithFp8 || has_fp8(device);
}

bool Operation::takes(c10::Device device, at::ScalarType dtype) const {
  if (dtype == at::kHalf) return dtypes == Dtypes::kAll;
  return dtype == at::kBFloat16 ? runs_on(device) : dtype == first_dtype();
}

Trial Operation::trial(const Problem& problem, c10::Device device, at::ScalarType dtype) const {
  Operands operands(at::dtype(dtype).device(device), dtype, problem.offset);
  return make_trial(operands, problem);
}

void Operation::check(const Problem& problem, c10::Device device, at::ScalarType dtype) const {
  const c10::InferenceMode any_caller(false);
  const at::NoGradGuard no_grad;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const bool is_exact = first_dtype() == at::kBFloat16;
  Operands on_cpu(is_exact ? dtype : at::kDouble, dtype, problem.offset);
  const auto matches = is_exact ? has_same_bits : is_close;
  const auto expected = make_trial(on_cpu, problem)(libtorch_table());
  const auto actual = trial(problem, device, dtype)(cuda_table());
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (!expected[i].defined() || matches(actual[i], expected[i])) continue;
    throw Error("it differs from libtorch in its result ", i, ", on ", problem.rows, " rows of ",
                problem.width, " in ", dtype, " (variant ", problem.variant, ", offset ",
                problem.offset, ")");
  }
}

void Operation::check(c10::Device device, at::ScalarType dtype) const {
  const std::string_view own(name);
  if (own == "to_fp8" || own == "transpose_fp8") {
    for (const auto& problem :
         {Problem{3, 16, 1, 1}, Problem{5, 272, 3}, Problem{141, 48, 2}, Problem{144, 144, 0}})
      check(problem, device, dtype);
    return;
  }
  if (is_for_experts) {
    // The sort's scan takes several warps only with many choices, and a store several blocks.
    const std::int64_t wide = own == "sort_choices"      ? 120'000
                              : own.starts_with("route") ? 300
                                                         : 4104;
    for (const auto& problem :
         {Problem{3, 77, 1, 1}, Problem{5, wide, 3}, Problem{9, 264, 2}, Problem{19, 128, 0}})
      check(problem, device, dtype);
    return;
  }
  // The blocks of these kernels take several rows each only once they fill the GPU.
  const auto per_multiprocessor = own == "norm_backward" ? 4 : own.starts_with("qk_norm") ? 1 : 0;
  const auto many = std::max<std::int64_t>(
      5, (per_multiprocessor * cuda::Gpu::at(gpu_index(device)).multiprocessors()) + 1);
  for (const auto& problem : {Problem{3, 77, 1, 1}, Problem{5, 264, 3}, Problem{2, 8208, 2},
                              Problem{many, 2047, 0}, Problem{many, 4096, 0}})
    check(problem, device, dtype);
}

std::span<const Operation> operations() {
  using enum Dtypes;
  static constexpr Operation kOperations[] = {
      {"norm", kAll, copy<&Table::norm>, try_norm, 4, 4096},
      {"norm_backward", kAll, copy<&Table::norm_backward>, try_norm_backward, 5, 4096},
      {"swiglu", kAll, copy<&Table::swiglu>, try_swiglu, 3, 14336},
      {"swiglu_backward", kAll, copy<&Table::swiglu_backward>, try_swiglu_backward, 6, 14336},
      {"geglu", kAll, copy<&Table::geglu>, try_geglu, 3, 14336},
      {"geglu_backward", kAll, copy<&Table::geglu_backward>, try_geglu_backward, 6, 14336},
      {"rotary", kAll, copy<&Table::rotary>, try_rotary, 2, 6144},
      {"qk_norm", kAll, copy<&Table::qk_norm>, try_qk_norm, 2, 6144},
      {"qk_norm_backward", kAll, copy<&Table::qk_norm_backward>, try_qk_norm_backward, 3, 6144},
      {"cross_entropy", kAll, copy<&Table::cross_entropy>, try_cross_entropy, 2, 128256},
      {"squared_norm", kOfState, copy<&Table::squared_norm>, try_squared_norm, 1, 16384},
      {"adamw", kOfState, copy<&Table::adamw>, try_adamw, 7, 16384},
      {"sgd", kOfState, copy<&Table::sgd>, try_sgd, 5, 16384},
      {"muon_momentum", kOfState, copy<&Table::muon_momentum>, try_muon_momentum, 4, 16384},
      {"round_to_bf16", kBf16, copy<&Table::round_to_bf16>, try_round_to_bf16, 3, 16384},
      {"raise_amax", kBf16WithFp8, copy<&Table::raise_amax>, try_raise_amax, 1, 4096},
      {"to_fp8", kBf16WithFp8, copy<&Table::to_fp8>, try_to_fp8, 2, 14336},
      {"transpose_fp8", kBf16WithFp8, copy<&Table::transpose_fp8>, try_transpose_fp8, 1, 14336},
      {"raise_amaxes", kBf16WithFp8, copy<&Table::raise_amaxes>, try_raise_amaxes, 2, 16384},
      {"slices_to_fp8", kBf16WithFp8, copy<&Table::slices_to_fp8>, try_slices_to_fp8, 2.5, 16384},
      {"route", kAll, copy<&Table::route>, try_route, 1, 128, true},
      {"route_backward", kAll, copy<&Table::route_backward>, try_route_backward, 3, 128, true},
      {"sort_choices", kAll, copy<&Table::sort_choices>, try_sort_choices, 0.75, 64, true},
      {"dispatch", kAll, copy<&Table::dispatch>, try_dispatch, 5, 2048, true},
      {"combine", kAll, copy<&Table::combine>, try_combine, 5, 2048, true},
      {"expert_gate", kAll, copy<&Table::expert_gate>, try_expert_gate, 3, 768, true},
      {"expert_gate_backward", kAll, copy<&Table::expert_gate_backward>, try_expert_gate_backward,
       6, 768, true},
      {"store_expert_gradient", kAll, copy<&Table::store_expert_gradient>,
       try_store_expert_gradient, 2, 16384, true}};
  return kOperations;
}

}  // namespace tandem::detail::kernels
