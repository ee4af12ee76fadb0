// The experts' operations from libtorch's own. None makes the host wait, or adds in a free order.
#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include "kernels/libtorch/operations.h"
#include "kernels/table.h"

namespace tandem::detail::kernels::libtorch {
namespace {

at::Tensor widened(const at::Tensor& x) { return x.to(at::toOpMathType(x.scalar_type())); }

at::Tensor choices_of_rows(const ExpertGateOperands& in) {
  return in.choices.narrow(0, 0, in.gate_and_up.size(0)).to(at::kLong);
}

at::Tensor weights_of_rows(const ExpertGateOperands& in) {
  return in.weights.view(-1).index_select(0, choices_of_rows(in)).unsqueeze(1);
}

}  // namespace

Routes route(const at::Tensor& logits, std::int64_t top_k, bool normalizes) {
  const auto wide = widened(logits);
  const auto order =
      std::get<1>(wide.detach().sort(/*stable=*/true, /*dim=*/1, /*descending=*/true));
  const auto experts = order.narrow(1, 0, top_k);
  return {experts.to(at::kInt).contiguous(),
          normalizes ? wide.gather(1, experts).softmax(1) : wide.softmax(1).gather(1, experts)};
}

at::Tensor route_backward(const at::Tensor& logits, const Routes& routes, bool normalizes,
                          const at::Tensor& d_weights, const at::Tensor& d_logits) {
  const auto spread = [&, experts = routes.experts.to(at::kLong)](const at::Tensor& values) {
    return values.new_zeros(logits.sizes()).scatter_(1, experts, values);
  };
  const auto probabilities = normalizes ? spread(routes.weights) : widened(logits).softmax(1);
  const auto gradient =
      spread(d_weights).sub_((routes.weights * d_weights).sum(1, true)).mul_(probabilities);
  if (d_logits.defined()) gradient.add_(d_logits);
  return gradient.type_as(logits);
}

SortedChoices sort_choices(const at::Tensor& experts, const ExpertRanges& groups) {
  const auto keys = (experts - groups.first).floor_divide_(groups.span);
  const auto has_no_row = (keys < 0).logical_or_(keys >= groups.count);
  if (groups.span > 1)
    has_no_row.logical_or_((keys.unsqueeze(2) == keys.unsqueeze(1)).tril_(-1).any(2));
  const auto [sorted, choices] =
      keys.masked_fill_(has_no_row, groups.count).flatten().sort(/*stable=*/true, 0, false);
  const auto rows =
      at::empty_like(sorted).scatter_(0, choices, at::arange(sorted.numel(), sorted.options()));
  return {rows.view_as(experts).masked_fill(has_no_row, -1), choices.to(at::kInt),
          at::searchsorted(sorted, at::arange(groups.count, sorted.options()), /*out_int32=*/true,
                           /*right=*/true)};
}

at::Tensor dispatch(const at::Tensor& x, const at::Tensor& rows, std::int64_t count) {
  // The choices without a row all go to one that is then left out.
  const auto places = rows.masked_fill(rows < 0, count).flatten().to(at::kLong);
  const auto tokens = at::arange(rows.numel(), places.options()).floor_divide_(rows.size(1));
  return x.index_select(
      0, places.new_empty({count + 1}).scatter_(0, places, tokens).slice(0, 0, count));
}

at::Tensor combine(const at::Tensor& x, const at::Tensor& rows, const at::Tensor& base) {
  const auto sum = x.new_zeros({rows.size(0), x.size(1)}, at::toOpMathType(x.scalar_type()));
  if (base.defined()) sum.copy_(base);
  for (std::int64_t place = 0; place < rows.size(1) && x.size(0) > 0; ++place) {
    const auto own = rows.select(1, place);
    sum.add_(x.index_select(0, own.clamp_min(0)).masked_fill_((own < 0).unsqueeze(1), 0));
  }
  return sum.type_as(x);
}

at::Tensor expert_gate(const ExpertGateOperands& in) {
  const auto gate = in.gelu ? libtorch_table().geglu : libtorch_table().swiglu;
  return gate(in.gate_and_up, {}).mul_(weights_of_rows(in));
}

at::Tensor expert_gate_backward(const ExpertGateOperands& in, const at::Tensor& dy,
                                const at::Tensor& d_weights) {
  const auto backward =
      in.gelu ? libtorch_table().geglu_backward : libtorch_table().swiglu_backward;
  const auto weights = weights_of_rows(in);
  const auto [dx, y] = backward(in.gate_and_up, dy, true, {});
  d_weights.view(-1).scatter_(0, choices_of_rows(in), (widened(dy) * y).sum(1));
  dy.copy_(y.mul_(weights));
  return dx.mul_(weights);
}

void store_expert_gradient(const at::Tensor& gradient, const at::Tensor& ends,
                           const Destination& to) {
  const auto is_empty = ends.diff(1, 0, ends.new_zeros({1})) == 0;
  deliver(gradient.flatten(1).masked_fill(is_empty.unsqueeze(1), 0).view_as(gradient), to);
}

}  // namespace tandem::detail::kernels::libtorch
