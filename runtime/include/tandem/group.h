#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "tandem/collectives.h"
#include "tandem/world.h"

namespace tandem {

/// The group of this rank, among equal groups that divide the world. A cheap handle, which may be
/// an argument of a recomputed unit.
///
/// All ranks of the world make each collective call, in one order, each in its own group. In groups
/// of one rank nothing is sent.
class ProcessGroup {
 public:
  /// Groups of `size` ranks that lie `stride` apart: on 4 ranks, size 2 gives {0, 1} and {2, 3},
  /// and with stride 2 it gives {0, 2} and {1, 3}. `size * stride` must divide the ranks. All ranks
  /// call it; only the first call for a shape makes a communicator.
  ProcessGroup(World& world, int size, int stride = 1);

  // These are local.
  /// This rank's number in its group.
  int rank() const { return member_; }
  int size() const { return size_; }
  int stride() const { return stride_; }
  /// The rank in the world of member `number`.
  int member(int number) const;
  bool operator==(const ProcessGroup&) const = default;

  /// For Tandem's own use.
  ProcessGroup(std::shared_ptr<detail::WorldState> world, int size, int stride);
  const std::shared_ptr<detail::WorldState>& state() const { return world_; }

 private:
  std::shared_ptr<detail::WorldState> world_;
  int size_;
  int stride_;
  int member_ = 0;
};

/// As over the world, but over a group. Its members pass the same shape and dtype.
void all_reduce(const ProcessGroup& group, const at::Tensor& tensor, ReduceOp op = ReduceOp::kSum);
at::Tensor all_gather(const ProcessGroup& group, const at::Tensor& tensor);

/// Cuts dimension 0 into equal parts, sends part i to member i, and returns the parts received, in
/// the order of their senders, on the device of `tensor`. Members pass the same shape and dtype.
///
/// Its derivative is the reverse exchange. So a gradient is required on all ranks or on none, and a
/// backward that reaches the result on one rank must reach it on all; otherwise the job ends with
/// an error. A rank that has no use for the result adds `0 * result.sum()` to its loss.
at::Tensor all_to_all(const ProcessGroup& group, const at::Tensor& tensor);

struct AllToAllResult {
  at::Tensor tensor;
  /// How many of its rows came from each member. As `send_rows`, it sends them back.
  std::vector<std::int64_t> receive_rows;
};

/// The same with uneven parts: member i gets the next `send_rows[i]` rows, which may be none.
/// Members pass the same dtype and shape of a row. The hosts exchange the counts, so none waits for
/// its device.
AllToAllResult all_to_all(const ProcessGroup& group, const at::Tensor& tensor,
                          at::IntArrayRef send_rows);

}  // namespace tandem
