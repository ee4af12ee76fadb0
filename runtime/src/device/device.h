#pragma once

#include <c10/core/Device.h>

#include "world_state.h"

// All that the runtime asks of c10::cuda. CMake picks the file that defines it.
namespace tandem::detail {

c10::Device tensor_device(WorldState& world);

/// The stream on which libtorch queues the calling thread's work.
Stream compute_stream(WorldState& world);

}  // namespace tandem::detail
