#include "nn/tiles.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/native/CPUBlas.h>

#include <algorithm>
#include <array>
#include <memory>

// Without the kernels that this announces, libtorch would call the BLAS for every tile.
#if __has_include(<oneapi/dnnl/dnnl_config.h>)
#include <oneapi/dnnl/dnnl_config.h>
#endif

#include "kernels/cpu/parallel.h"
#include "nn/packing.h"
#include "schedule/layout.h"

namespace tandem::detail::tiles {
namespace {

using Index = std::int64_t;

// A block of the left operand stays in the cache while panels of the right one pass.
constexpr Index kBlockRows = 528;
constexpr Index kPanelColumns = 64;
constexpr Index kDepth = 512;
// Rows that lie a power of two apart would compete for the same lines of the cache.
constexpr Index kBlockStride = kDepth + 16;

// libtorch keeps a kernel for every shape that a thread has asked for. Whatever the number of
// tokens, rows thus come in these strips, and a packed block's depth is padded to this step.
constexpr std::array<Index, 7> kStrips = {48, 24, 12, 6, 4, 2, 1};
constexpr Index kDepthStep = 32;

constexpr Index kSmallestSide = 16;
// The kernels address a strip or a panel with 32 bits.
constexpr Index kLargestStride = 1 << 22;
constexpr Index kTermsWorthAThread = 1 << 20;

struct Scratch {
  alignas(64) std::array<float, kBlockRows * kBlockStride> block;
  alignas(64) std::array<float, kDepth * kPanelColumns> panel;
};

Matrix matrix_of(const at::Tensor& x) {
  return {x.const_data_ptr<float>(), x.size(0), x.size(1), x.stride(0), x.stride(1)};
}

bool has_dense_rows(const at::Tensor& x) { return x.stride(1) == 1 && x.stride(0) >= x.size(1); }

// `a` has at most a block's rows.
void multiply_block(float* to, Index stride, Matrix a, Matrix b, bool adds) {
  thread_local const auto scratch = std::make_unique_for_overwrite<Scratch>();
  for (Index k = 0; k < a.columns; k += kDepth) {
    auto block = a.part(0, k, a.rows, kDepth);
    if (block.column_stride != 1) {
      const Index depth = round_up(block.columns, kDepthStep);
      pack(block, scratch->block.data(), kBlockStride);
      for (Index row = 0; row < block.rows; ++row)
        std::fill_n(scratch->block.data() + (row * kBlockStride) + block.columns,
                    depth - block.columns, 0);
      std::fill_n(scratch->panel.data() + (block.columns * kPanelColumns),
                  (depth - block.columns) * kPanelColumns, 0);
      block = {scratch->block.data(), block.rows, depth, kBlockStride, 1};
    }
    for (Index column = 0; column < b.columns; column += kPanelColumns) {
      const auto panel = b.part(k, column, kDepth, kPanelColumns);
      pack(panel, scratch->panel.data(), kPanelColumns);
      Index row = 0;
      for (const Index strip : kStrips) {
        for (; row + strip <= block.rows; row += strip) {
          at::native::cpublas::brgemm(strip, panel.columns, block.columns, block.row_stride,
                                      kPanelColumns, stride, adds || k > 0,
                                      block.data + (row * block.row_stride), scratch->panel.data(),
                                      to + (row * stride) + column);
        }
      }
    }
  }
}

}  // namespace

bool are_faster() {
#if defined(__x86_64__) && defined(DNNL_EXPERIMENTAL_UKERNEL)
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f") && at::hasMKL() &&
         at::hasMKLDNN() && at::globalContext().userEnabledMkldnn();
#else
  return false;
#endif
}

bool suit(const at::Tensor& to, const at::Tensor& a, const at::Tensor& b) {
  const auto fits = [](const at::Tensor& x) {
    return x.is_cpu() && x.scalar_type() == at::kFloat && !x.is_neg() && !x._is_zerotensor() &&
           std::min(x.size(0), x.size(1)) >= kSmallestSide &&
           std::max(x.stride(0), x.stride(1)) <= kLargestStride &&
           (has_dense_rows(x) || (x.stride(0) == 1 && x.stride(1) >= x.size(0)));
  };
  return fits(to) && fits(a) && fits(b) && has_dense_rows(to) && a.size(0) == to.size(0) &&
         a.size(1) == b.size(0) && b.size(1) == to.size(1);
}

void multiply(const at::Tensor& to, const at::Tensor& a, const at::Tensor& b, bool adds) {
  const auto left = matrix_of(a);
  const auto right = matrix_of(b);
  auto* const result = to.data_ptr<float>();
  const Index stride = to.stride(0);
  const Index panels = (right.columns + kPanelColumns - 1) / kPanelColumns;
  const auto tasks = [&](Index rows) { return (left.rows + rows - 1) / rows * panels; };
  // Smaller blocks pack each panel more often, so they only serve to keep all threads busy.
  const bool is_scarce = tasks(kBlockRows) < 4 * (at::get_num_threads() - 1);
  const Index rows = is_scarce ? 3 * kStrips[0] : kBlockRows;
  const Index terms = std::min(rows, left.rows) * kPanelColumns * left.columns;

  in_parallel_ranges(tasks(rows), 1 + (kTermsWorthAThread / terms), [&](Index begin, Index end) {
    while (begin < end) {
      const Index row = begin / panels * rows;
      const Index column = begin % panels * kPanelColumns;
      const Index count = std::min(end - begin, panels - (begin % panels));
      multiply_block(result + (row * stride) + column, stride,
                     left.part(row, 0, rows, left.columns),
                     right.part(0, column, right.rows, count * kPanelColumns), adds);
      begin += count;
    }
  });
}

}  // namespace tandem::detail::tiles
