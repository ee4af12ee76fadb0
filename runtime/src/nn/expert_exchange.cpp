#include "nn/expert_exchange.h"

#include <ATen/ATen.h>

#include "device/all_to_all.h"
#include "engine/routed_rows.h"
#include "nn/node.h"
#include "tandem/error.h"

namespace tandem::detail {

ExpertExchange::ExpertExchange(const ProcessGroup& group, const kernels::Table& table,
                               const at::Tensor& experts, std::int64_t count,
                               const at::Tensor& member_ends, int derivatives)
    : group_(group), own_ends_(count / group.size()) {
  constexpr const char* kOperation = "counting the experts' tokens";
  const auto zero = member_ends.new_zeros({1});
  const auto own = at::cat(
      {zero, member_ends, zero, table.sort_choices(experts, {count}).ends, zero + derivatives});
  const auto all =
      copy_to_host(*group.state(), kOperation, unchecked_all_gather(group, kOperation, own));
  const auto of_members = all.accessor<int, 2>();
  const int rank = group.rank();
  const auto first = group.size() + 1 + own_experts().first;
  for (int member = 0; member < group.size(); ++member) {
    const auto ends = of_members[member];
    if (ends[own.numel() - 1] != derivatives) {
      throw Error("[experts] ranks ", group.member(rank), " and ", group.member(member),
                  " differ in which of the input and the weights require a gradient; make that "
                  "the same on all ranks, also on one that has no tokens");
    }
    send_rows_.push_back(of_members[rank][member + 1] - of_members[rank][member]);
    receive_rows_.push_back(ends[rank + 1] - ends[rank]);
    for (std::int64_t i = 0; i < std::ssize(own_ends_); ++i)
      own_ends_[i] += ends[first + i + 1] - ends[first];
  }
  group.state()->shared<RoutedRows>().count += own_ends_.back();
}

kernels::ExpertRanges ExpertExchange::own_experts() const {
  return {.count = std::ssize(own_ends_), .first = group_.rank() * std::ssize(own_ends_)};
}

std::int64_t ExpertExchange::rows_sent() const { return c10::sum_integers(send_rows_); }

bool ExpertExchange::any_has_gradient(bool has_gradient) const {
  std::uint8_t any = has_gradient ? 1 : 0;
  group_.state()->host().merge_flags("the backward of the experts", {&any, 1});
  return any != 0;
}

at::Tensor ExpertExchange::send(std::string_view operation, const at::Tensor& rows) const {
  return exchange(operation, rows, false);
}

at::Tensor ExpertExchange::send_back(std::string_view operation, const at::Tensor& rows) const {
  return exchange(operation, rows, true);
}

// The all-to-all's own derivative would give zeros even if no rank had a gradient, and the experts
// would then decay where those of one process do not.
at::Tensor ExpertExchange::exchange(std::string_view operation, const at::Tensor& rows,
                                    bool goes_back) const {
  const auto forward = [&] {
    return unchecked_all_to_all(group_, operation, rows, goes_back ? receive_rows_ : send_rows_,
                                goes_back ? send_rows_ : receive_rows_);
  };
  if (!at::GradMode::is_enabled()) return forward();
  const auto backward = [*this, goes_back, name = concat("gradient of the ", operation),
                         width = rows.size(1), options = rows.options()](
                            const Tensors& /*saved*/, const Tensors& gradients, const auto&) {
    auto gradient = gradients[0];
    if (!any_has_gradient(gradient.defined())) return Tensors(1);
    const auto& counts = goes_back ? send_rows_ : receive_rows_;
    if (!gradient.defined()) gradient = at::zeros({c10::sum_integers(counts), width}, options);
    return Tensors{exchange(name, gradient, !goes_back)};
  };
  return as_one_node(
      "plain_experts", {rows}, {}, [&] { return Tensors{forward()}; }, backward,
      NodeKind::kCollective)[0];
}

at::Tensor ExpertExchange::pack(const kernels::Routes& routes) {
  return at::cat({routes.experts.type_as(routes.weights), routes.weights}, 1);
}

kernels::Routes ExpertExchange::unpack(const at::Tensor& rows) {
  const auto halves = rows.tensor_split(2, 1);
  return {halves[0].detach().to(at::kInt).contiguous(), halves[1].contiguous()};
}

}  // namespace tandem::detail
