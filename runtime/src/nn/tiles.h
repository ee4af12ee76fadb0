#pragma once

#include <ATen/core/Tensor.h>

// Matrix products in fp32 on the CPU, tile by tile, with the kernels that oneDNN generates for the
// processor. Unlike libtorch's call for a whole product by oneDNN, they write where they are told.
namespace tandem::detail::tiles {

/// Whether this processor's BLAS is slower: MKL leaves AMD's AVX-512 unused. With AVX2 it is ahead.
bool are_faster();

/// Whether `multiply` takes these operands, and they are large enough to be worth it.
bool suit(const at::Tensor& to, const at::Tensor& a, const at::Tensor& b);

/// Writes or adds `a` times `b` to `to`. The number of threads does not change the result.
void multiply(const at::Tensor& to, const at::Tensor& a, const at::Tensor& b, bool adds);

}  // namespace tandem::detail::tiles
