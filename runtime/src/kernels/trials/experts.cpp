// The trials of the experts' operations.
#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

#include "kernels/trials/makers.h"

namespace tandem::detail::kernels {
namespace {

/// The width counts the experts. Variant 3 chooses more than a warp has lanes, and variant 2 among
/// many ties, with zeros of both signs.
struct TriedRouter {
  TriedRouter(Operands& make, const Problem& problem)
      : logits(make.elements({problem.rows, problem.width}, problem.variant == 2 ? 0.2 : 2)),
        top_k(std::min<std::int64_t>(problem.variant == 3 ? 34 : 8, problem.width)),
        normalizes(problem.variant > 1) {
    if (problem.variant == 2) logits.round_();
  }

  at::Tensor logits;
  std::int64_t top_k;
  bool normalizes;
};

/// [tokens, top k] among `count` experts, which are at least three times top k.
at::Tensor distinct_choices(Operands& make, std::int64_t tokens, std::int64_t top_k,
                            std::int64_t count) {
  const auto first = make.below(count, tokens).unsqueeze(1);
  const auto steps = make.below(3, tokens).unsqueeze(1) + 1;
  return ((first + steps * at::arange(top_k, first.options())) % count).to(at::kInt);
}

/// In odd variants some choices have no row, and top k is odd.
struct TriedRows {
  TriedRows(Operands& make, const Problem& problem) {
    const auto sorted = libtorch_table().sort_choices(
        distinct_choices(make, problem.rows, is_odd(problem) ? 5 : 4, 24),
        is_odd(problem) ? ExpertRanges{6, 0, 4} : ExpertRanges{24});
    rows = sorted.rows;
    count = sorted.ends[-1].item<std::int64_t>();
  }

  at::Tensor rows;
  std::int64_t count;
};

/// Every other weight has a row.
ExpertGateOperands expert_gate_operands(Operands& make, const Problem& problem) {
  const auto weights = make.wide({problem.rows, 2});
  const auto choices = at::arange((2 * problem.rows) - 1, 0, -2, weights.options().dtype(at::kInt));
  return {make.elements({problem.rows, 2 * problem.width}, 2), weights, choices,
          problem.variant > 1};
}

}  // namespace

Trial try_route(Operands& make, const Problem& problem) {
  return [in = TriedRouter(make, problem)](const Table& table) {
    const auto [experts, weights] = table.route(in.logits, in.top_k, in.normalizes);
    return Tensors{experts, weights};
  };
}

Trial try_route_backward(Operands& make, const Problem& problem) {
  const TriedRouter in(make, problem);
  return [in, routes = libtorch_table().route(in.logits, in.top_k, in.normalizes),
          d_weights = make.wide({problem.rows, in.top_k}),
          d_logits = is_odd(problem) ? at::Tensor()
                                     : make.elements(in.logits.sizes())](const Table& table) {
    return Tensors{table.route_backward(in.logits, routes, in.normalizes, d_weights, d_logits)};
  };
}

// The choices take an eighth of the problem's bytes. By variant: all of 128 experts; some of them;
// more than a block has threads; and a few groups of several.
Trial try_sort_choices(Operands& make, const Problem& problem) {
  constexpr ExpertRanges kGroups[] = {{128}, {32, 64}, {300}, {4, 0, 32}};
  const std::int64_t top_k = is_odd(problem) ? 7 : 8;
  const auto bytes = problem.rows * problem.width * make.element_size();
  const auto experts =
      distinct_choices(make, 1 + (bytes / 32 / top_k), top_k, problem.variant == 2 ? 300 : 128);
  return [experts, groups = kGroups[problem.variant],
          is_partial = is_odd(problem)](const Table& table) {
    auto [rows, choices, ends] = table.sort_choices(experts, groups);
    if (is_partial)
      choices.masked_fill_(at::arange(choices.numel(), ends.options()) >= ends[-1], -1);
    return Tensors{rows, choices, ends};
  };
}

Trial try_dispatch(Operands& make, const Problem& problem) {
  return [x = make.elements({problem.rows, problem.width}), to = TriedRows(make, problem)](
             const Table& table) { return Tensors{table.dispatch(x, to.rows, to.count)}; };
}

Trial try_combine(Operands& make, const Problem& problem) {
  const TriedRows from(make, problem);
  return [x = make.elements({from.count, problem.width}), rows = from.rows,
          base = problem.variant > 1 ? make.elements({problem.rows, problem.width}) : at::Tensor()](
             const Table& table) { return Tensors{table.combine(x, rows, base)}; };
}

Trial try_expert_gate(Operands& make, const Problem& problem) {
  return [in = expert_gate_operands(make, problem)](const Table& table) {
    return Tensors{table.expert_gate(in)};
  };
}

Trial try_expert_gate_backward(Operands& make, const Problem& problem) {
  const auto in = expert_gate_operands(make, problem);
  // What is not written has the size of a large sum, by which the others' errors are judged.
  const auto d_weights =
      at::full_like(in.weights, 8 * std::sqrt(static_cast<double>(problem.width)));
  return [in, d_weights, dy = make.elements({problem.rows, problem.width})](const Table& table) {
    return Tensors{table.expert_gate_backward(in, dy, d_weights), dy, d_weights};
  };
}

// A row is a group. Except in variant 0, every third has no tokens and holds NaN, and the place is
// wide or added to.
Trial try_store_expert_gradient(Operands& make, const Problem& problem) {
  const auto gradient = make.elements({problem.rows, problem.width});
  const auto has_rows =
      at::arange(problem.rows, gradient.options().dtype(at::kInt)) % 3 != problem.variant - 1;
  gradient.masked_fill_(has_rows.logical_not().unsqueeze(1), NAN);
  const Destination to{
      is_odd(problem) ? make.wide(gradient.sizes()) : make.elements(gradient.sizes()),
      problem.variant > 1};
  return [gradient, ends = has_rows.cumsum(0, at::kInt), to](const Table& table) {
    table.store_expert_gradient(gradient, ends, to);
    return Tensors{to.place};
  };
}

}  // namespace tandem::detail::kernels
