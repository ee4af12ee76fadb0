#include "device/device.h"

namespace tandem::detail {

c10::Device tensor_device(WorldState& /*world*/) { return c10::kCPU; }

Stream compute_stream(WorldState& /*world*/) { return {}; }

}  // namespace tandem::detail
