#include "nn/expert_steps.h"

#include <ATen/ATen.h>

#include <utility>

#include "engine/weight_gradient.h"
#include "nn/grouped_products.h"

// `std::exchange` lets go of a tensor as soon as it has been read, which lowers the peak of memory.
namespace tandem::detail {
namespace {

at::Tensor stacked_gradient(const GroupedProducts& products, const at::Tensor& weights,
                            const at::Tensor& dy, const at::Tensor& x) {
  const WeightGradient gradient(weights);
  products.weight_gradient(dy, x, {gradient.place, gradient.adds});
  return gradient.for_autograd();
}

}  // namespace

at::Tensor ExpertSteps::forward(at::Tensor tokens, kernels::Routes routes,
                                const std::optional<ProcessGroup>& group, bool records,
                                Tensors& saved) {
  if (!group) return local_forward(std::move(tokens), routes, saved);
  const auto table = kernels::expert_table_for(tokens);
  const auto wide_table = kernels::expert_table_for(routes.weights);
  const auto count = saved[kGateUp].size(0) * group->size();
  const auto sent = table.sort_choices(routes.experts, ExpertExchange::members(*group, count));
  const auto packed = ExpertExchange::pack(routes);
  const auto& exchange =
      exchange_.emplace(*group, table, routes.experts, count, sent.ends, records ? 1 : 0);
  saved[kSentRows] = sent.rows;

  // The long exchange goes first, so that the host gets ahead of the device again.
  auto rows = table.dispatch(std::exchange(tokens, {}), sent.rows, exchange.rows_sent());
  rows = exchange.send("dispatch to experts", rows);
  if (records && saved[kGateUp].requires_grad()) saved[kReceived] = rows;
  routes = ExpertExchange::unpack(
      exchange.send("dispatch of the router's choices",
                    wide_table.dispatch(packed, sent.rows, exchange.rows_sent())));
  rows = local_forward(std::exchange(rows, {}), routes, saved);
  rows = exchange.send_back("combine from experts", rows);
  return table.combine(rows, sent.rows, {});
}

at::Tensor ExpertSteps::local_forward(at::Tensor tokens, const kernels::Routes& routes,
                                      Tensors& saved) {
  const auto table = kernels::expert_table_for(tokens);
  const auto& gate_up = saved[kGateUp];
  const auto sorted =
      table.sort_choices(routes.experts, exchange_ ? exchange_->own_experts()
                                                   : kernels::ExpertRanges{gate_up.size(0)});
  const auto count = exchange_ ? exchange_->own_ends().back() : routes.experts.numel();
  auto rows = table.dispatch(std::exchange(tokens, {}), sorted.rows, count);
  if (!has_grouped_kernel(gate_up, count))
    host_ends_ = exchange_ ? exchange_->own_ends() : to_numbers(sorted.ends);
  saved[kWeights] = routes.weights;
  saved[kRows] = sorted.rows;
  saved[kChoices] = sorted.choices;
  saved[kEnds] = sorted.ends;

  const GroupedProducts products{sorted.ends, host_ends_};
  saved[kGateAndUp] = products.forward(std::exchange(rows, {}), gate_up);
  rows = products.forward(
      table.expert_gate({saved[kGateAndUp], routes.weights, sorted.choices, gelu_}), saved[kDown]);
  return table.combine(rows, sorted.rows, {});
}

ExpertSteps::Gradients ExpertSteps::backward(const Tensors& saved, at::Tensor dy, Needs needs,
                                             const std::function<at::Tensor()>& make_tokens) const {
  if (!exchange_) return local_backward(saved, std::move(dy), needs, make_tokens);
  const auto table = kernels::expert_table_for(dy);
  auto rows = table.dispatch(std::exchange(dy, {}), saved[kSentRows], exchange_->rows_sent());
  rows = exchange_->send("gradient of the combine from experts", rows);
  needs.tokens = true;  // another member may need its own
  auto gradients =
      local_backward(saved, std::exchange(rows, {}), needs, [&] { return saved[kReceived]; });
  rows = table.combine(std::exchange(gradients.of_rows, {}), gradients.rows, {});
  gradients.of_rows = exchange_->send_back("gradient of the dispatch to experts", rows);
  gradients.rows = saved[kSentRows];
  // Of all members that a token went to, one has a choice's gradient and the others have 0.
  rows = exchange_->send_back("gradient of the router's choices", gradients.of_weights);
  gradients.of_weights = kernels::expert_table_for(rows).combine(rows, gradients.rows, {});
  return gradients;
}

ExpertSteps::Gradients ExpertSteps::local_backward(
    const Tensors& saved, at::Tensor dy, Needs needs,
    const std::function<at::Tensor()>& make_tokens) const {
  const auto table = kernels::expert_table_for(dy);
  const GroupedProducts products{saved[kEnds], host_ends_};
  const auto count = saved[kGateAndUp].size(0);
  const auto& weights = saved[kWeights];
  Gradients gradients{.rows = saved[kRows],
                      .of_weights = exchange_ ? at::zeros_like(weights) : at::empty_like(weights)};
  at::Tensor d_gate_and_up;
  {
    const auto d_rows = table.dispatch(std::exchange(dy, {}), saved[kRows], count);
    // First the activation's gradient, and then the activation.
    const auto activation = products.input_gradient(d_rows, saved[kDown]);
    d_gate_and_up = table.expert_gate_backward({saved[kGateAndUp], weights, saved[kChoices], gelu_},
                                               activation, gradients.of_weights);
    if (needs.down)
      gradients.of_down = stacked_gradient(products, saved[kDown], d_rows, activation);
  }
  if (needs.gate_up) {
    gradients.of_gate_up = stacked_gradient(products, saved[kGateUp], d_gate_and_up,
                                            table.dispatch(make_tokens(), saved[kRows], count));
  }
  if (needs.tokens) gradients.of_rows = products.input_gradient(d_gate_and_up, saved[kGateUp]);
  return gradients;
}

}  // namespace tandem::detail
