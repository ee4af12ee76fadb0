#pragma once

#include <functional>
#include <string_view>

#include "world_state.h"

namespace tandem::detail {

/// Runs one collective as if on the compute stream: after the work queued there so far, and before
/// what comes later. So its operands may be temporaries. In a group of one rank it runs nothing,
/// so there the collective must be in place.
void inline_collective(WorldState& world, std::string_view operation,
                       const std::function<void(Communicator&)>& issue, Group group = {});

}  // namespace tandem::detail
