// The operations for FP8 from libtorch's own.
#include <ATen/ATen.h>

#include <algorithm>
#include <limits>

#include "kernels/cuda/arguments.h"
#include "kernels/fp8_copies.h"
#include "kernels/libtorch/operations.h"

namespace tandem::detail::kernels {

at::Tensor new_amax(const at::Tensor& like) {
  return at::zeros({}, at::dtype(at::kFloat).device(like.device()));
}

namespace libtorch {
namespace {

at::Tensor magnitude_in(const at::Tensor& x) { return x.amax().maximum(x.amin().neg_()); }

void raise_to(const at::Tensor& amax, const at::Tensor& magnitude) {
  // A NaN may have either sign.
  amax.view(at::kInt).clamp_min_(magnitude.to(at::kFloat).view(at::kInt).bitwise_and(0x7fffffff));
}

/// Writes the inverse scales, and returns the scales.
at::Tensor scales_of(const at::Tensor& amaxes, const at::Tensor& inverse_scales) {
  const auto ranges = amaxes.clamp_min(cuda::kLeastAmax)
                          .masked_fill_(amaxes.isinf(), std::numeric_limits<float>::quiet_NaN());
  // With a number in its place, libtorch would multiply by a reciprocal.
  const auto largest = at::full_like(ranges, cuda::kLargestFp8);
  inverse_scales.copy_(ranges / largest);
  return largest / ranges;
}

/// As bytes.
at::Tensor scaled_to_fp8(const at::Tensor& x, const at::Tensor& scale) {
  const auto values = x.to(at::kBFloat16).to(at::kFloat).mul_(scale);
  return values.clamp_(-cuda::kLargestFp8, cuda::kLargestFp8)
      .to(at::kFloat8_e4m3fn)
      .view(at::kByte);
}

}  // namespace

void raise_amax(const at::Tensor& x, const at::Tensor& amax) {
  if (amax.defined() && x.numel() > 0) raise_to(amax, magnitude_in(x));
}

Fp8Copies to_fp8(const at::Tensor& x, const at::Tensor& amax, bool straight, bool transposed) {
  auto copies = empty_copies(x, straight, transposed);
  const auto scale = scales_of(amax.squeeze(), copies.inverse_scale);
  const auto rows = x.size(0);
  const auto straight_bytes = straight ? copies.straight.view(at::kByte) : at::Tensor();
  const auto transposed_bytes = transposed ? copies.transposed.view(at::kByte).t() : at::Tensor();
  const auto at_once = 1 + (piece_length(x) / std::max<std::int64_t>(x.size(1), 1));
  for (std::int64_t first = 0; first < rows; first += at_once) {
    const auto count = std::min(at_once, rows - first);
    const auto bytes = scaled_to_fp8(x.narrow(0, first, count), scale);
    if (straight) straight_bytes.narrow(0, first, count).copy_(bytes);
    if (transposed) transposed_bytes.narrow(0, first, count).copy_(bytes);
  }
  if (transposed) transposed_bytes.slice(0, rows).zero_();
  return copies;
}

at::Tensor transpose_fp8(const at::Tensor& x) {
  auto result = empty_transposed(x, x.scalar_type());
  const auto bytes = result.view(at::kByte);
  bytes.slice(1, 0, x.size(0)).copy_(x.view(at::kByte).t());
  bytes.slice(1, x.size(0)).zero_();
  return result;
}

void raise_amaxes(const Fp8Slices& slices) {
  for (std::size_t i = 0; i < slices.from.size(); ++i)
    raise_to(slices.amaxes[slices.scale_of[i]], magnitude_in(slices.from[i]).to(at::kBFloat16));
}

void slices_to_fp8(const Fp8Slices& slices) {
  const auto scales = scales_of(slices.amaxes, slices.inverse_scales);
  const auto length = piece_length(scales);
  for (std::size_t i = 0; i < slices.from.size(); ++i) {
    const auto from = slices.from[i].view(-1), to = slices.to[i].view(-1).view(at::kByte);
    const auto scale = scales[slices.scale_of[i]];
    for (std::int64_t first = 0; first < from.numel(); first += length) {
      to.slice(0, first, first + length)
          .copy_(scaled_to_fp8(from.slice(0, first, first + length), scale));
    }
  }
}

}  // namespace libtorch
}  // namespace tandem::detail::kernels
