// The launches of routing.cu, sort.cu and experts.cu.
#include <ATen/ATen.h>

#include "kernels/cuda/launch.h"
#include "kernels/table.h"

namespace tandem::detail::kernels::gpu {
namespace {

cuda::RouteArguments route_arguments(const at::Tensor& logits, const Routes& routes,
                                     bool normalizes) {
  return {.logits = address(logits),
          .experts = address<int>(routes.experts),
          .weights = address<float>(routes.weights),
          .tokens = logits.size(0),
          .count = static_cast<int>(logits.size(1)),
          .top_k = static_cast<int>(routes.experts.size(1)),
          .normalizes = normalizes};
}

/// A block for each row of `x`.
Grid by_rows(const at::Tensor& x) {
  return {x.size(0), 1, threads_for(vectors_in(x.size(1), x), kUsualThreads)};
}

void move_rows(const char* kernel, const at::Tensor& from, const at::Tensor& to,
               const at::Tensor& tokens, const at::Tensor& rows, const at::Tensor& base) {
  cuda::DispatchArguments a{.from = address(from),
                            .to = address(to),
                            .rows = address<int>(rows),
                            .base = address(base),
                            .tokens = tokens.size(0),
                            .width = tokens.size(1),
                            .top_k = static_cast<int>(rows.size(1))};
  a.aligned = are_aligned({a.from, a.to, a.base}, a.width, from);
  launch({"experts", kernel}, from, by_rows(tokens), a);
}

void launch_expert_gate(const char* kernel, const ExpertGateOperands& in, const at::Tensor& y,
                        const at::Tensor& dx, const at::Tensor& d_weights) {
  cuda::GateArguments gate{address(in.gate_and_up), address(y), address(dx), y.size(0), y.size(1)};
  gate.aligned = are_aligned({gate.x, gate.y, gate.dx}, gate.width, y);
  launch({"experts", kernel}, y, by_rows(y),
         cuda::ExpertGateArguments{gate, address<int>(in.choices), address<float>(in.weights),
                                   address<float>(d_weights), in.gelu});
}

}  // namespace

Routes route(const at::Tensor& logits, std::int64_t top_k, bool normalizes) {
  const Index tokens = logits.size(0);
  Routes routes{at::empty({tokens, top_k}, logits.options().dtype(at::kInt)),
                at::empty({tokens, top_k}, logits.options().dtype(at::kFloat))};
  launch({"routing", "route"}, logits, {divide_up(tokens, kUsualThreads / kWarp), 1, kUsualThreads},
         route_arguments(logits, routes, normalizes));
  return routes;
}

at::Tensor route_backward(const at::Tensor& logits, const Routes& routes, bool normalizes,
                          const at::Tensor& d_weights, const at::Tensor& d_logits) {
  auto gradient = at::empty(logits.sizes(), logits.options());
  auto a = route_arguments(logits, routes, normalizes);
  a.d_weights = address<float>(d_weights);
  a.d_other = address(d_logits);
  a.d_logits = address(gradient);
  launch({"routing", "route_backward"}, logits, {a.tokens, 1, threads_for(a.count, kUsualThreads)},
         a);
  return gradient;
}

SortedChoices sort_choices(const at::Tensor& experts, const ExpertRanges& groups) {
  const auto options = experts.options();
  SortedChoices sorted{at::empty(experts.sizes(), options), at::empty({experts.numel()}, options),
                       at::empty({groups.count}, options)};
  // Even without choices a block runs, to write the ends.
  const Index blocks = std::max<Index>(divide_up(experts.numel(), kUsualThreads), 1);
  const auto parts = at::empty({groups.count, blocks}, options);
  const auto totals = at::empty({groups.count}, options);
  const cuda::SortArguments a{.experts = address<int>(experts),
                              .rows = address<int>(sorted.rows),
                              .choices = address<int>(sorted.choices),
                              .ends = address<int>(sorted.ends),
                              .parts = address<int>(parts),
                              .totals = address<int>(totals),
                              .count = static_cast<int>(experts.numel()),
                              .blocks = static_cast<int>(blocks),
                              .top_k = static_cast<int>(experts.size(1)),
                              .groups = static_cast<int>(groups.count),
                              .first = static_cast<int>(groups.first),
                              .span = static_cast<int>(groups.span)};
  const auto run = [&](const char* kernel, Grid grid) {
    launch({"sort", kernel}, cuda::Format::kFp32, experts.device(), grid, a);
  };
  run("count_choices", {blocks, 1, kUsualThreads});
  run("scan_choices", {groups.count, 1, threads_for(divide_up(blocks, 4), kUsualThreads)});
  run("place_choices", {blocks, 1, kUsualThreads});
  return sorted;
}

at::Tensor dispatch(const at::Tensor& x, const at::Tensor& rows, std::int64_t count) {
  auto to = at::empty({count, x.size(1)}, x.options());
  move_rows("dispatch", x, to, x, rows, {});
  return to;
}

at::Tensor combine(const at::Tensor& x, const at::Tensor& rows, const at::Tensor& base) {
  auto to = at::empty({rows.size(0), x.size(1)}, x.options());
  move_rows("combine", x, to, to, rows, base);
  return to;
}

at::Tensor expert_gate(const ExpertGateOperands& in) {
  const auto& x = in.gate_and_up;
  auto y = at::empty({x.size(0), x.size(1) / 2}, x.options());
  launch_expert_gate("expert_gate", in, y, {}, {});
  return y;
}

at::Tensor expert_gate_backward(const ExpertGateOperands& in, const at::Tensor& dy,
                                const at::Tensor& d_weights) {
  auto dx = at::empty(in.gate_and_up.sizes(), dy.options());
  launch_expert_gate("expert_gate_backward", in, dy, dx, d_weights);
  return dx;
}

void store_expert_gradient(const at::Tensor& gradient, const at::Tensor& ends,
                           const Destination& to) {
  constexpr Index kVectorsOfAThread = 2;
  cuda::StoreGradientArguments a{.from = address(gradient),
                                 .to = address(to.place),
                                 .ends = address<int>(ends),
                                 .groups = ends.numel(),
                                 .count = gradient.numel() / ends.numel(),
                                 .is_wide = to.place.dtype() != gradient.dtype(),
                                 .adds = to.adds};
  a.aligned = are_aligned({a.from, a.to}, a.count, gradient);
  const Index blocks = divide_up(vectors_in(a.count, gradient), kVectorsOfAThread * kUsualThreads);
  launch({"experts", "store_expert_gradient"}, gradient, {blocks, a.groups, kUsualThreads}, a);
}

}  // namespace tandem::detail::kernels::gpu
