#pragma once

#include <ATen/core/Tensor.h>

#include "backend.h"
#include "engine/sharding.h"
#include "schedule/layout.h"

// What the shards of trained and of frozen weights do alike.
namespace tandem::detail {

/// The local segments, which end a shard that is given as bytes. Undefined if there are none.
at::Tensor local_parts(const at::Tensor& shard, const Layout& layout);

/// Queues the all-gather of one segment into a weight buffer, from `part`, or in place if that is
/// undefined.
void gather_segment(Communicator& communicator, const Layout::Segment& segment,
                    const Sharding& sharding, const at::Tensor& buffer, const at::Tensor& part);

}  // namespace tandem::detail
