#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <string_view>

#include "tandem/group.h"
#include "world_state.h"

// Collectives for callers whose ranks are known to agree on shapes, so that the hosts exchange
// nothing. They run as if on the compute stream, so operands may be temporaries. All ranks of the
// world make each call. `operation` names it in errors and traces, such as "dispatch to experts":
// it is the same on all ranks, and holds no number that changes between steps.
namespace tandem::detail {

inline Group shape_of(const ProcessGroup& group) { return {group.stride(), group.size()}; }

/// Sends the next `send_rows[i]` rows of `tensor`, which is on the world's device, to member i, and
/// returns `receive_rows[i]` rows from each, contiguous. It has a derivative, which takes an
/// undefined gradient as zeros. Every rank's loss must depend on the result, even if that is empty.
/// A group of one returns `tensor` itself.
at::Tensor unchecked_all_to_all(const ProcessGroup& group, std::string_view operation,
                                const at::Tensor& tensor, at::IntArrayRef send_rows,
                                at::IntArrayRef receive_rows);
/// The same with equal parts of dimension 0.
at::Tensor unchecked_all_to_all(const ProcessGroup& group, std::string_view operation,
                                const at::Tensor& tensor);

/// Communicator::all_to_all_v between two contiguous tensors on the device. A group other than the
/// world must have been created. A group of one only copies.
void all_to_all_bytes(WorldState& world, std::string_view operation, const at::Tensor& from,
                      std::span<const ByteRange> sends, const at::Tensor& to,
                      std::span<const ByteRange> receives, Group group = {});

/// In place, on a contiguous tensor on the device: int32, int64, fp32 or fp64. No derivative.
void unchecked_all_reduce(const ProcessGroup& group, std::string_view operation,
                          const at::Tensor& tensor, Reduction reduction = Reduction::kSum);
/// The members' tensors, which are on the device, stacked. No derivative.
at::Tensor unchecked_all_gather(const ProcessGroup& group, std::string_view operation,
                                const at::Tensor& tensor);

/// A contiguous copy on the host of a small tensor on the device. The host waits for the compute
/// stream under the watchdog, as `operation`. Local.
at::Tensor copy_to_host(WorldState& world, std::string_view operation, const at::Tensor& tensor);

}  // namespace tandem::detail
