#include "nn/scaled_product.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include <cstdint>
#include <optional>

#include "schedule/fp8_rule.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

constexpr std::uintptr_t kCublasAlignment = 16;

// A single row counts as contiguous whatever its stride, which cuBLAS is given all the same.
bool suits_cublas(const at::Tensor& x) {
  return x.is_contiguous() && (x.dim() != 2 || x.numel() == 0 || x.stride(0) == x.size(1)) &&
         reinterpret_cast<std::uintptr_t>(x.const_data_ptr()) % kCublasAlignment == 0;
}

/// For a scale, whose copy costs next to nothing.
at::Tensor suited_to_cublas(const at::Tensor& x) {
  return suits_cublas(x) ? x : x.clone(at::MemoryFormat::Contiguous);
}

void check_fp8_operand(const Fp8Matrix& x, at::Device device) {
  const auto& [values, scale] = x;
  if (values.scalar_type() != at::kFloat8_e4m3fn || values.dim() != 2 ||
      values.size(1) % kFp8Multiple != 0 || !suits_cublas(values) || values.device() != device) {
    throw Error("[scaled_product] an operand is ", values.scalar_type(), " of ", values.sizes(),
                " with strides ", values.strides(), " and offset ", values.storage_offset(), " on ",
                values.device(), "; it must be a contiguous E4M3 matrix on ", device,
                " whose width and address are multiples of 16");
  }
  if (scale.scalar_type() != at::kFloat || scale.numel() != 1 || scale.device() != device) {
    throw Error("[scaled_product] a scale is ", scale.scalar_type(), " of ", scale.sizes(), " on ",
                scale.device(), "; it must be one fp32 number on ", device);
  }
}

void check_scaled_product(const at::Tensor& to, const Fp8Matrix& a, const Fp8Matrix& b,
                          const at::Tensor& bias) {
  check_fp8_operand(a, to.device());
  check_fp8_operand(b, to.device());
  const auto columns = b.values.size(0);
  if (a.values.size(1) != b.values.size(1) || columns % kFp8Multiple != 0 ||
      to.sizes() != at::IntArrayRef{a.values.size(0), columns}) {
    throw Error("[scaled_product] the operands are ", a.values.sizes(), " and ", b.values.sizes(),
                ", and the result is ", to.sizes(),
                "; they must be [m, k], [n, k] and [m, n], with n a multiple of 16");
  }
  if (to.scalar_type() != at::kBFloat16 && (to.scalar_type() != at::kFloat || bias.defined())) {
    throw Error("[scaled_product] the result is ", to.scalar_type(),
                "; it must be bf16, or fp32 without a bias");
  }
  if (bias.defined() && (bias.scalar_type() != at::kBFloat16 || bias.device() != to.device() ||
                         bias.sizes() != at::IntArrayRef{columns})) {
    throw Error("[scaled_product] the bias is ", bias.scalar_type(), " of ", bias.sizes(), " on ",
                bias.device(), "; it must be bf16 of [", columns, "] on ", to.device());
  }
}

}  // namespace

void scaled_product(const at::Tensor& to, const Fp8Matrix& a, const Fp8Matrix& b,
                    const ScaledProductOptions& options) {
  check_scaled_product(to, a, b, options.bias);
  if (a.values.numel() == 0) {
    if (!options.adds) to.zero_();
    return;
  }
  // `_scaled_mm` has no way to add, and only this order of operands: row-major, column-major.
  const bool is_direct = !options.adds && suits_cublas(to);
  auto result = is_direct ? to : at::empty(to.sizes(), to.options());
  // On CUDA it asks for a writable pointer to the bias, after which a unit would take checksums.
  const auto bias = options.bias.defined()
                        ? std::optional(options.bias.clone(at::MemoryFormat::Contiguous))
                        : std::nullopt;
  // With AMX, libtorch would call oneDNN, whose results and temporaries are not those of other
  // CPUs.
  auto& context = at::globalContext();
  const bool suspends_onednn = to.is_cpu() && context.userEnabledMkldnn();
  if (suspends_onednn) context.setUserEnabledMkldnn(false);
  const auto resume = c10::make_scope_exit([&] {
    if (suspends_onednn) context.setUserEnabledMkldnn(true);
  });
  at::_scaled_mm_out(result, a.values, b.values.t(), suited_to_cublas(a.scale),
                     suited_to_cublas(b.scale), bias, /*scale_result=*/std::nullopt,
                     to.scalar_type(), options.fast_accumulation);
  if (!is_direct) options.adds ? to.add_(result) : to.copy_(result);
}

}  // namespace tandem::detail
