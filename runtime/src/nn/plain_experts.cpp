// The experts from libtorch's own operations, with autograd. No operation adds to one row twice, so
// a GPU gives the same bits at each run.
#include <ATen/ATen.h>

#include <numeric>

#include "kernels/table.h"
#include "nn/expert_checks.h"
#include "nn/expert_exchange.h"
#include "nn/grouped_products.h"
#include "nn/products.h"
#include "tandem/experts.h"

namespace tandem::detail {
namespace {

/// The table's `dispatch` and `combine`, with derivatives.
class PlainRows {
 public:
  PlainRows(const kernels::SortedChoices& sorted, std::int64_t count)
      : choices_(sorted.choices.narrow(0, 0, count).to(at::kLong)),
        tokens_(sorted.rows.size(0)),
        top_k_(sorted.rows.size(1)) {}

  /// From a row for each choice.
  at::Tensor select(const at::Tensor& all) const {
    return all.flatten(0, 1).index_select(0, choices_);
  }
  at::Tensor dispatch(const at::Tensor& x) const {
    return select(x.unsqueeze(1).expand({-1, top_k_, -1}));
  }
  at::Tensor combine(const at::Tensor& rows) const {
    return rows.new_zeros({tokens_ * top_k_, rows.size(1)})
        .index_copy_(0, choices_, rows)
        .unflatten(0, {tokens_, top_k_})
        .sum(1, false, rows.scalar_type());
  }

 private:
  at::Tensor choices_;
  std::int64_t tokens_;
  std::int64_t top_k_;
};

// An expert without tokens runs too, so that the graph is the same on all ranks.
at::Tensor plain_own_experts(const at::Tensor& tokens, const kernels::Routes& routes,
                             const kernels::ExpertRanges& own, const nn::ExpertWeights& weights,
                             bool gelu) {
  const auto sorted = kernels::libtorch_table().sort_choices(routes.experts, own);
  auto counts = to_numbers(sorted.ends);
  const PlainRows rows(sorted, counts.back());
  std::adjacent_difference(counts.begin(), counts.end(), counts.begin());
  const auto scales = rows.select(routes.weights.unsqueeze(2)).split_with_sizes(counts);
  const auto gate_ups = weights.gate_up.unbind();
  const auto downs = weights.down.unbind();
  auto parts = rows.dispatch(tokens).split_with_sizes(counts);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const auto halves = at::linear(parts[i], gate_ups[i]).tensor_split(2, 1);
    const auto gate = gelu ? at::gelu(halves[0], "tanh") : at::silu(halves[0]);
    parts[i] = at::linear(gate * halves[1] * scales[i].type_as(gate), downs[i]);
  }
  return rows.combine(at::cat(parts));
}

at::Tensor plain_shared_experts(const ProcessGroup& group, const at::Tensor& tokens,
                                const kernels::Routes& routes, const nn::ExpertWeights& weights,
                                bool gelu) {
  const auto& table = kernels::libtorch_table();
  const auto count = weights.router.size(0);
  const auto sent = table.sort_choices(routes.experts, ExpertExchange::members(group, count));
  int derivatives = 0;
  for (const auto& each : {tokens, routes.weights, weights.gate_up, weights.down})
    derivatives = (2 * derivatives) + (at::GradMode::is_enabled() && each.requires_grad() ? 1 : 0);
  const ExpertExchange exchange(group, table, routes.experts, count, sent.ends, derivatives);
  const PlainRows rows(sent, exchange.rows_sent());
  const auto received = exchange.send("dispatch to experts", rows.dispatch(tokens));
  const auto choices = ExpertExchange::unpack(exchange.send(
      "dispatch of the router's choices", rows.dispatch(ExpertExchange::pack(routes))));
  const auto results = plain_own_experts(received, choices, exchange.own_experts(), weights, gelu);
  return rows.combine(exchange.send_back("combine from experts", results));
}

}  // namespace
}  // namespace tandem::detail

namespace tandem::nn {

ExpertResult plain_experts(const at::Tensor& x, const ExpertWeights& weights,
                           const ExpertOptions& options) {
  const auto [router, group] = detail::check_experts("plain_experts", x, weights, options);
  const auto logits = detail::plain_linear(x, router);
  const auto tokens = detail::as_rows(x);
  const auto routes = detail::kernels::libtorch_table().route(detail::as_rows(logits),
                                                              options.top_k, options.normalizes);
  const auto y =
      group ? detail::plain_shared_experts(*group, tokens, routes, weights, options.gelu)
            : detail::plain_own_experts(tokens, routes, {logits.size(-1)}, weights, options.gelu);
  return {at::_unsafe_view(y, x.sizes()), logits};
}

}  // namespace tandem::nn
