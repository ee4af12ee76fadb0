// From tensors to the launches of fp8.cu.
#include <ATen/ATen.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/slice_list.h"
#include "kernels/fp8_copies.h"

namespace tandem::detail::kernels::gpu {
namespace {

template <typename Arguments>
void launch_fp8(const char* name, c10::Device device, Index blocks, const Arguments& arguments) {
  launch({"fp8", name}, cuda::Format::kBf16, device, {blocks, 1, kUsualThreads}, arguments);
}

Index tiles_along(Index elements) { return std::max<Index>(divide_up(elements, cuda::kTile), 1); }

Index count_tiles(const at::Tensor& x) { return tiles_along(x.size(0)) * tiles_along(x.size(1)); }

cuda::Fp8Matrix matrix_of(const at::Tensor& x, const at::Tensor& transposed) {
  return {.from = x.const_data_ptr(),
          .transposed = address(transposed),
          .rows = x.size(0),
          .padded_rows = padded_for_fp8(x.size(0)),
          .width = x.size(1),
          .row_stride = x.stride(0),
          .tiles_across = static_cast<unsigned>(tiles_along(x.size(1)))};
}

void launch_on_slices(const char* name, const Fp8Slices& on, bool casts) {
  const auto device = on.amaxes.device();
  std::vector<cuda::Fp8Slice> entries;
  entries.reserve(on.from.size());
  for (std::size_t i = 0; i < on.from.size(); ++i) {
    TORCH_INTERNAL_ASSERT(on.from[i].dtype() == on.from[0].dtype());
    entries.push_back({on.from[i].const_data_ptr(), casts ? address(on.to[i]) : nullptr,
                       on.scale_of[i], on.from[i].numel()});
  }
  const ListedSlices slices(std::move(entries), device);
  launch_fp8(name, device, std::max<Index>(slices.chunks(), casts ? 1 : 0),
             cuda::Fp8SlicesArguments{
                 .slices = slices.list(),
                 .amaxes = address<float>(on.amaxes),
                 .inverse_scales = address<float>(on.inverse_scales),
                 .scales = on.amaxes.numel(),
                 .is_wide = !on.from.empty() && on.from[0].scalar_type() == at::kFloat});
}

}  // namespace

void raise_amax(const at::Tensor& x, const at::Tensor& amax) {
  if (!amax.defined() || x.numel() == 0) return;
  // The order of the elements does not matter.
  raise_amaxes({.from = {x.is_non_overlapping_and_dense() ? x : x.contiguous()},
                .scale_of = {0},
                .amaxes = amax});
}

Fp8Copies to_fp8(const at::Tensor& x, const at::Tensor& amax, bool straight, bool transposed) {
  auto copies = empty_copies(x, straight, transposed);
  const auto from = in_vectors(x);
  launch_fp8(
      "to_fp8", x.device(), count_tiles(x),
      cuda::ToFp8Arguments{matrix_of(from, copies.transposed), address(copies.straight),
                           amax.const_data_ptr<float>(), address<float>(copies.inverse_scale)});
  return copies;
}

at::Tensor transpose_fp8(const at::Tensor& x) {
  auto result = empty_transposed(x, x.scalar_type());
  const auto from = in_vectors(x);
  launch_fp8("transpose_fp8", x.device(), count_tiles(x), matrix_of(from, result));
  return result;
}

void raise_amaxes(const Fp8Slices& slices) { launch_on_slices("raise_amaxes", slices, false); }

void slices_to_fp8(const Fp8Slices& slices) { launch_on_slices("slices_to_fp8", slices, true); }

}  // namespace tandem::detail::kernels::gpu
