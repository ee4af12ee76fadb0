#pragma once

#include <ATen/core/Tensor.h>

namespace tandem::detail {

/// A contiguous matrix in E4M3, which stands for `values * scale`. The scale is an fp32 scalar.
struct Fp8Matrix {
  at::Tensor values;
  at::Tensor scale;
};

struct ScaledProductOptions {
  /// Added to each row. It needs a result in bf16.
  at::Tensor bias;
  bool adds = false;
  /// Lets the tensor cores sum in less than fp32. Long sums of gradients lose too much by that.
  bool fast_accumulation = false;
};

/// Writes or adds `a` times the transpose of `b` to `to`, which is bf16 or fp32. Adding takes a
/// temporary like `to`, and so does a `to` whose rows lie apart.
///
/// On every device it throws for operands that cuBLAS would refuse: the widths, and the rows of
/// `b`, must be multiples of 16, and the matrices must start at multiples of 16 bytes.
void scaled_product(const at::Tensor& to, const Fp8Matrix& a, const Fp8Matrix& b,
                    const ScaledProductOptions& options = {});

}  // namespace tandem::detail
