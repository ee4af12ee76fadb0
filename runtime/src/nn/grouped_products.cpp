#include "nn/grouped_products.h"

#include <ATen/ATen.h>
#include <c10/util/strides.h>

#include <algorithm>

#include "device/device.h"
#include "kernels/cuda/gpu.h"
#include "nn/chunk.h"
#include "nn/products.h"

namespace tandem::detail {
namespace {

/// `_grouped_mm` wants addresses and strides in multiples of this.
constexpr std::int64_t kGroupedAlignment = 16;

/// `x`, or a copy with zeros after its last `dimensions` where `_grouped_mm` would refuse it.
at::Tensor padded_for_groups(const at::Tensor& x, std::int64_t dimensions) {
  const auto multiple = kGroupedAlignment / x.element_size();
  auto sizes = x.sizes().vec();
  for (auto size = sizes.end() - dimensions; size != sizes.end(); ++size)
    *size = (*size + multiple - 1) / multiple * multiple;
  // Unlike is_contiguous, this also judges the strides of dimensions of size 1.
  if (x.sizes() == sizes && x.strides() == c10::contiguous_strides(sizes) &&
      reinterpret_cast<std::uintptr_t>(x.const_data_ptr()) % kGroupedAlignment == 0) {
    return x;
  }
  auto padded = x.new_zeros(sizes);
  padded.as_strided(x.sizes(), padded.strides()).copy_(x);
  return padded;
}

/// The memory of `weights`, for as long as those live. On CUDA `_grouped_mm` asks for a writable
/// pointer to its operands, after which a unit would take checksums of its own storage.
at::Tensor unwatched(const at::Tensor& weights) {
  return at::for_blob(const_cast<void*>(weights.const_data_ptr()), weights.sizes())
      .strides(weights.strides())
      .options(weights.options())
      .target_device(weights.device())
      .make_tensor();
}

/// Calls `use(group, first row, rows)` for each group.
template <typename Use>
void for_each_group(const std::vector<std::int64_t>& ends, const Use& use) {
  for (std::int64_t group = 0, first = 0; const auto end : ends) {
    use(group++, first, end - first);
    first = end;
  }
}

at::Tensor multiply_groups(const GroupedProducts& groups, const at::Tensor& x,
                           const at::Tensor& weights, bool transposes) {
  const auto turn = [&](const at::Tensor& matrices) {
    return transposes ? matrices.mT() : matrices;
  };
  const auto columns = weights.size(transposes ? 1 : 2);
  if (groups.host_ends.empty() && x.size(0) > 0) {
    return at::_grouped_mm(padded_for_groups(x, 1), turn(padded_for_groups(unwatched(weights), 2)),
                           groups.ends)
        .narrow(1, 0, columns)
        .contiguous();
  }
  auto y = x.new_empty({x.size(0), columns});
  for_each_group(groups.host_ends, [&](std::int64_t group, std::int64_t first, std::int64_t rows) {
    if (rows > 0)
      multiply_into(y.narrow(0, first, rows), x.narrow(0, first, rows), turn(weights[group]),
                    false);
  });
  return y;
}

}  // namespace

bool has_grouped_kernel(const at::Tensor& weights, std::int64_t rows) {
  if (!is_gpu(weights.device()) || weights.scalar_type() != at::kBFloat16) return false;
  const int generation = cuda::Gpu::at(gpu_index(weights.device())).capability() / 10;
  const auto elements = std::max({weights.numel(), rows * weights.size(1), rows * weights.size(2)});
  return (generation == 9 || generation == 10) && weights.size(0) <= kMostGroupedMatrices &&
         elements <= kMostGroupedElements;
}

std::vector<std::int64_t> to_numbers(const at::Tensor& integers) {
  const auto on_host = integers.cpu().to(at::kLong).contiguous();
  const auto* first = on_host.const_data_ptr<std::int64_t>();
  return {first, first + on_host.numel()};
}

at::Tensor GroupedProducts::forward(const at::Tensor& x, const at::Tensor& weights) const {
  return multiply_groups(*this, x, weights, true);
}

at::Tensor GroupedProducts::input_gradient(const at::Tensor& dy, const at::Tensor& weights) const {
  return multiply_groups(*this, dy, weights, false);
}

void GroupedProducts::weight_gradient(const at::Tensor& dy, const at::Tensor& x,
                                      const kernels::Destination& to) const {
  if (x.size(0) == 0) {
    if (!to.adds) to.place.zero_();
  } else if (host_ends.empty()) {
    // Only in this layout, with the rows outermost in both, may groups be empty or of any length.
    const auto all = at::_grouped_mm(padded_for_groups(dy, 1).t(), padded_for_groups(x, 1), ends);
    kernels::expert_table_for(x).store_expert_gradient(
        all.narrow(1, 0, dy.size(1)).narrow(2, 0, x.size(1)).contiguous(), ends, to);
  } else {
    for_each_group(host_ends, [&](std::int64_t group, std::int64_t first, std::int64_t rows) {
      if (rows > 0) {
        multiply_into(to.place[group], dy.narrow(0, first, rows).t(), x.narrow(0, first, rows),
                      to.adds);
      } else if (!to.adds) {
        to.place[group].zero_();
      }
    });
  }
}

}  // namespace tandem::detail
