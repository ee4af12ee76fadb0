// From tensors to the launches of rotary.cu and qk_norm.cu.
#include <ATen/ATen.h>

#include <algorithm>
#include <bit>
#include <limits>

#include "kernels/cuda/launch.h"
#include "kernels/table.h"

namespace tandem::detail::kernels::gpu {
namespace {

Index half_of(const at::Tensor& table) { return table.defined() ? table.size(-1) / 2 : 0; }

Index table_stride(const at::Tensor& table) {
  return table.defined() && table.dim() == 3 ? table.size(1) * table.size(2) : 0;
}

/// The operands of qk_norm.cu's kernels, and how their blocks cover a token.
class QkNormLaunch {
 public:
  static bool takes(const QkNormOperands& in) {
    const auto& x = in.joined;
    constexpr Index kMost = std::numeric_limits<int>::max();
    const Index widest = std::max(in.gains[0].numel(), in.gains[1].numel());
    return x.numel() > 0 && count_rows(x) <= kMost && x.size(2) <= 1 << 20 &&
           are_aligned({}, in.size | half_of(in.cos), x) &&
           (widest == in.size ? is_within_a_warp(vectors_in(widest, x))
                              : vectors_in(widest, x) <= kMostThreads);
  }

  /// `heads` are the results, or in backward their gradients.
  QkNormLaunch(const QkNormOperands& in, at::TensorList heads) : joined_(keep(dense(in.joined))) {
    const bool by_head = in.gains[0].numel() == in.size && in.gains[1].numel() == in.size;
    const Index widest = std::max(heads[0].size(1), heads[1].size(1)) * in.size;
    arguments = {.joined = address(joined_),
                 .cos = address(keep(dense(in.cos))),
                 .sin = address(keep(dense(in.sin))),
                 .table_stride = table_stride(in.cos),
                 .tokens = static_cast<unsigned>(count_rows(joined_)),
                 .length = static_cast<unsigned>(joined_.size(1)),
                 .channels = static_cast<int>(joined_.size(2)),
                 .size = static_cast<int>(in.size),
                 .half = static_cast<int>(half_of(in.cos)),
                 .lanes = by_head ? static_cast<int>(vectors_in(in.size, joined_)) : 0,
                 .eps = static_cast<float>(in.eps),
                 .gain_offset = static_cast<float>(in.gain_offset)};
    // Small blocks leave few threads idle beside a narrow key.
    grid.threads = by_head ? 2 * kWarp : threads_for(vectors_in(widest, joined_), kMostThreads);
    int column = 0;
    for (std::size_t i = 0; i < 3; ++i) {
      const auto part = keep(heads[i]);
      const auto gain = i < 2 ? keep(in.gains[i]) : at::Tensor();
      const auto width = static_cast<int>(part.size(1) * in.size);
      arguments.parts[i] = {.heads = address(part),
                            .strides = {part.stride(0), part.stride(1), part.stride(2)},
                            .gain = gain.defined() ? gain.const_data_ptr() : nullptr,
                            .span = gain.defined() ? static_cast<int>(gain.numel()) : width,
                            .width = width,
                            .first_column = column,
                            .first_piece = static_cast<int>(grid.y)};
      column += width;
      grid.y += divide_up(vectors_in(width, joined_), grid.threads);
    }
    // A block more would wait for a whole other one to end.
    grid.x =
        std::clamp<Index>(resident_blocks(joined_, grid.threads) / grid.y, 1, arguments.tokens);
  }

  void run(const char* name) const { launch({"qk_norm", name}, joined_, grid, arguments); }

  cuda::QkNormArguments arguments{};
  Grid grid{};

 private:
  static bool is_within_a_warp(Index lanes) {
    return lanes <= kWarp && std::has_single_bit(static_cast<unsigned>(lanes));
  }
  at::Tensor keep(const at::Tensor& x) { return kept_.emplace_back(in_vectors(x)); }

  Tensors kept_;
  at::Tensor joined_;
};

}  // namespace

void rotary(at::TensorList from, const at::Tensor& cos, const at::Tensor& sin, bool backward,
            at::TensorList to, const at::Tensor& amax) {
  const auto& like = from[0];
  const auto cosines = dense(cos), sines = dense(sin);
  cuda::RotaryArguments a{.cos = address(cosines),
                          .sin = address(sines),
                          .table_stride = table_stride(cos),
                          .batch = like.size(0),
                          .length = like.size(2),
                          .half = half_of(cos),
                          .rest = like.size(3) - (2 * half_of(cos)),
                          .backward = backward,
                          .amax = address<float>(amax)};
  bool aligned = are_aligned({a.cos, a.sin}, a.half | a.rest, like);
  Index heads = 0;
  Tensors sources;
  for (std::size_t i = 0; i < from.size(); ++i) {
    const auto& source = sources.emplace_back(from[i].stride(3) == 1 ? from[i] : dense(from[i]));
    auto& part =
        a.parts[i] = {.from = address(source), .to = address(to[i]), .count = source.size(1)};
    for (int dim = 0; dim < 3; ++dim) {
      if (source.size(dim) == 1) continue;  // its stride may be anything
      part.from_strides[dim] = source.stride(dim);
      part.to_strides[dim] = to[i].stride(dim);
      aligned = aligned && are_aligned({}, source.stride(dim) | to[i].stride(dim), like);
    }
    aligned = aligned && are_aligned({part.from, part.to}, 0, like);
    heads += part.count;
  }
  const Index items = heads * (vectors_in(a.half, like) + vectors_in(a.rest, like));
  launch({"rotary", aligned ? "rotary" : "rotary_general"}, like,
         for_amax({a.length, a.batch, threads_for(items, kUsualThreads)}, amax), a);
}

Tensors qk_norm(const QkNormOperands& in) {
  if (!QkNormLaunch::takes(in)) return qk_norm_in_steps(table_for(in.joined), in);
  auto heads = empty_heads(split_heads(in.joined, in.size, in.key_heads));
  QkNormLaunch(in, heads).run("qk_norm");
  return heads;
}

at::Tensor qk_norm_backward(const QkNormOperands& in, at::TensorList gradients,
                            const std::array<Destination, 2>& d_gains, const at::Tensor& amax) {
  if (!QkNormLaunch::takes(in))
    return qk_norm_backward_in_steps(table_for(in.joined), in, gradients, d_gains, amax);
  QkNormLaunch kernel(in, gradients);
  auto d_joined = at::empty(in.joined.sizes(), in.joined.options());
  kernel.arguments.d_joined = address(d_joined);
  kernel.arguments.amax = address<float>(amax);
  std::array<at::Tensor, 2> parts;
  for (const std::size_t i : {0, 1}) {
    auto& heads = kernel.arguments.parts[i];
    parts[i] = gain_parts(d_gains[i], kernel.grid.x, heads.width);
    heads.d_gain_parts = address<float>(parts[i]);
  }
  kernel.run("qk_norm_backward");
  for (const std::size_t i : {0, 1}) sum_gain_parts(parts[i], d_gains[i], in.joined);
  return d_joined;
}

}  // namespace tandem::detail::kernels::gpu
