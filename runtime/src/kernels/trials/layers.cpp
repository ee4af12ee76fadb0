// The trials of the layers' operations.
#include <ATen/ATen.h>

#include <algorithm>

#include "kernels/trials/makers.h"

namespace tandem::detail::kernels {
namespace {

/// Variant 0 wants none.
struct TriedAmax {
  TriedAmax(const Operands& make, const Problem& problem)
      : value(problem.variant == 0 ? at::Tensor() : make.scalar(0)) {}

  /// It is exactly 0 whatever the results' own errors are.
  at::Tensor error(at::TensorList results) const {
    if (!value.defined()) return value;
    auto largest = at::zeros_like(value);
    for (const auto& each : results) largest = largest.maximum(each.abs().max().to(at::kFloat));
    return value - largest;
  }

  at::Tensor value;
};

NormOperands norm_operands(Operands& make, const Problem& problem) {
  return {make.elements({problem.rows, problem.width}), make.elements({problem.width}), 0.01,
          problem.variant > 1 ? 1.0 : 0.0};
}

template <auto kEntry>
Trial try_gate(Operands& make, const Problem& problem) {
  return [x = make.elements({problem.rows, 2 * problem.width}, is_odd(problem) ? 40 : 2),
          amax = TriedAmax(make, problem)](const Table& table) {
    const auto y = (table.*kEntry)(x, amax.value);
    return Tensors{y, amax.error(y)};
  };
}

template <auto kEntry>
Trial try_gate_backward(Operands& make, const Problem& problem) {
  return [x = make.elements({problem.rows, 2 * problem.width}, problem.variant > 1 ? 40 : 2),
          dy = make.elements({problem.rows, problem.width}), recomputes = !is_odd(problem),
          amax = TriedAmax(make, problem)](const Table& table) {
    const auto [dx, y] = (table.*kEntry)(x, dy, recomputes, amax.value);
    return Tensors{dx, recomputes ? y : dy, amax.error(dx)};
  };
}

// Only sizes that the kernel takes, since it leaves others to norm and rotary. By variant: heads of
// 128; a partial rotation with tables for each token; whole projections; and no rotation.
QkNormOperands qk_norm_operands(Operands& make, const Problem& problem) {
  constexpr std::int64_t kSizes[] = {128, 64, 48, 16};
  constexpr std::int64_t kRotated[] = {128, 32, 48, 0};
  const auto [rows, width, variant, offset] = problem;
  const auto size = kSizes[variant];
  const auto group = std::clamp<std::int64_t>(width / size / 6, 1, 21);
  const auto batch = variant == 0 ? 1 : 2;
  const auto gain = [&](std::int64_t heads) {
    return make.elements({variant == 2 ? heads * size : size});
  };
  const auto table = [&] {
    if (variant == 3) return at::Tensor();
    const auto all = make.elements({batch, rows, kRotated[variant]});
    return variant == 1 ? all : all[0];
  };
  return {.joined = make.elements({batch, rows, 6 * group * size}),
          .size = size,
          .key_heads = group,
          .gains = {gain(4 * group), gain(group)},
          .eps = 0.01,
          .gain_offset = is_odd(problem) ? 1.0 : 0.0,
          .cos = table(),
          .sin = table()};
}

}  // namespace

Trial try_norm(Operands& make, const Problem& problem) {
  const auto in = norm_operands(make, problem);
  const auto optional = [&] {
    return is_odd(problem) ? at::Tensor() : make.elements(in.x.sizes());
  };
  return [in, branch = optional(), sum = optional(),
          amax = TriedAmax(make, problem)](const Table& table) {
    const auto y = table.norm(in, branch, sum, amax.value);
    return Tensors{y, sum, amax.error(y)};
  };
}

Trial try_norm_backward(Operands& make, const Problem& problem) {
  const auto in = norm_operands(make, problem);
  const bool full = !is_odd(problem);
  return [in, full, dy = make.elements(in.x.sizes()),
          d_stream = full ? make.elements(in.x.sizes()) : at::Tensor(),
          d_gain = Destination{make.wide({problem.width}), problem.variant > 1},
          amax = TriedAmax(make, problem)](const Table& table) {
    const auto [dx, y] = table.norm_backward(in, dy, d_stream, d_gain, full, amax.value);
    return Tensors{dx, d_gain.place, full ? y : dy, amax.error(dx)};
  };
}

Trial try_swiglu(Operands& make, const Problem& problem) {
  return try_gate<&Table::swiglu>(make, problem);
}

Trial try_swiglu_backward(Operands& make, const Problem& problem) {
  return try_gate_backward<&Table::swiglu_backward>(make, problem);
}

Trial try_geglu(Operands& make, const Problem& problem) {
  return try_gate<&Table::geglu>(make, problem);
}

Trial try_geglu_backward(Operands& make, const Problem& problem) {
  return try_gate_backward<&Table::geglu_backward>(make, problem);
}

// Heads of 128 if they fill the width, and otherwise six of about a sixth of it. Variants 1
// and 2 rotate only a part of each, and 1 has tables for each token.
Trial try_rotary(Operands& make, const Problem& problem) {
  const bool many = problem.width % (6 * 128) == 0;
  const auto multiple = problem.width % 8 == 0 ? 16 : 2;
  const auto size = many ? 128 : multiple * (1 + (problem.width / multiple / 6));
  const auto group = many ? problem.width / size / 6 : 1;
  const auto batch = problem.variant == 0 ? 1 : 2;
  const auto heads = [&] {
    auto parts = make.elements({batch, problem.rows, 6 * group, size})
                     .transpose(1, 2)
                     .split_with_sizes({4 * group, group, group}, 1);
    parts.resize(problem.variant == 3 ? 1 : 3);
    return parts;
  };
  const bool is_partial = (problem.variant == 1 || problem.variant == 2) && size > multiple;
  const auto tables = make.elements({2, batch, problem.rows, size - (is_partial ? multiple : 0)});
  return
      [from = heads(), to = heads(), tables = problem.variant == 1 ? tables : tables.select(1, 0),
       backward = is_odd(problem), amax = TriedAmax(make, problem)](const Table& table) {
        table.rotary(from, tables[0], tables[1], backward, to, amax.value);
        auto results = to;
        results.push_back(amax.error(to));
        return results;
      };
}

Trial try_qk_norm(Operands& make, const Problem& problem) {
  return [in = qk_norm_operands(make, problem)](const Table& table) { return table.qk_norm(in); };
}

Trial try_qk_norm_backward(Operands& make, const Problem& problem) {
  const auto in = qk_norm_operands(make, problem);
  Tensors gradients;
  for (const auto& part : split_heads(in.joined, in.size, in.key_heads))
    gradients.push_back(make.elements(part.sizes()));
  const std::array<Destination, 2> d_gains = {
      {{problem.variant == 3 ? at::Tensor() : make.wide(in.gains[0].sizes()), problem.variant == 2},
       {make.wide(in.gains[1].sizes()), problem.variant == 1}}};
  return [=, amax = TriedAmax(make, problem)](const Table& table) {
    const auto d_joined = table.qk_norm_backward(in, gradients, d_gains, amax.value);
    return Tensors{d_joined, d_gains[0].place, d_gains[1].place, amax.error(d_joined)};
  };
}

// Rows are padded as the head pads them, and the padding must stay as it is.
Trial try_cross_entropy(Operands& make, const Problem& problem) {
  constexpr std::int64_t kIgnored = -100;
  const auto [rows, width, variant, offset] = problem;
  const auto targets = make.below(width, rows);
  targets.slice(0, 0, 1).fill_(width - 1);
  if (variant > 0) targets.slice(0, 1, rows, 3).fill_(kIgnored);
  constexpr LogitTransform kTransforms[] = {{}, {.scale = 0.75}, {.scale = 1.5, .cap = 6}, {}};
  return [targets, classes = width, transform = kTransforms[variant], losses = make.wide({rows}),
          logits = make.elements({rows, (width + 7) / 8 * 8}, variant == 1 ? 30 : 3),
          scales = variant == 3 ? at::Tensor() : make.wide({rows})](const Table& table) {
    table.cross_entropy(logits.narrow(1, 0, classes), targets, kIgnored, scales, losses, transform);
    return Tensors{losses, logits};
  };
}

}  // namespace tandem::detail::kernels
