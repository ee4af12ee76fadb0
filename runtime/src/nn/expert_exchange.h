#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string_view>
#include <vector>

#include "kernels/table.h"
#include "tandem/group.h"

namespace tandem::detail {

/// How one call's tokens travel within an expert group. A token goes once to each member that has
/// any of its experts, and comes back from there as one sum. It holds no tensor.
class ExpertExchange {
 public:
  /// `experts` are the choices among `count`, and `member_ends` come from sorting them by
  /// `members`. Members must pass the same `derivatives`, a number for which exchanges backward
  /// will make. All ranks call it, and their hosts wait for the device.
  ExpertExchange(const ProcessGroup& group, const kernels::Table& table, const at::Tensor& experts,
                 std::int64_t count, const at::Tensor& member_ends, int derivatives);

  static kernels::ExpertRanges members(const ProcessGroup& group, std::int64_t count) {
    return {.count = group.size(), .span = count / group.size()};
  }
  kernels::ExpertRanges own_experts() const;
  /// The ends of their rows, when the received choices are sorted by those.
  const std::vector<std::int64_t>& own_ends() const { return own_ends_; }
  std::int64_t rows_sent() const;

  /// Whether any rank of the world has a gradient for its output. All ranks call it, and none waits
  /// for its device.
  bool any_has_gradient(bool has_gradient) const;

  /// Rows that are sorted by member go out, and come back. Both have a derivative. All ranks call
  /// them.
  at::Tensor send(std::string_view operation, const at::Tensor& rows) const;
  at::Tensor send_back(std::string_view operation, const at::Tensor& rows) const;

  /// A token's choices and their weights as one row, in the weights' dtype, and the reverse.
  static at::Tensor pack(const kernels::Routes& routes);
  static kernels::Routes unpack(const at::Tensor& rows);

 private:
  at::Tensor exchange(std::string_view operation, const at::Tensor& rows, bool goes_back) const;

  ProcessGroup group_;
  std::vector<std::int64_t> send_rows_;
  std::vector<std::int64_t> receive_rows_;
  std::vector<std::int64_t> own_ends_;
};

}  // namespace tandem::detail
