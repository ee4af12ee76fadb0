#include <c10/cuda/CUDAStream.h>

#include "device/device.h"

namespace tandem::detail {

c10::Device tensor_device(WorldState& world) {
  if (world.device_kind() == DeviceKind::kCpu) return c10::kCPU;
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(world.backend().device_index())};
}

Stream compute_stream(WorldState& world) {
  if (world.device_kind() == DeviceKind::kCpu) return {};
  return {c10::cuda::getCurrentCUDAStream(tensor_device(world).index()).stream()};
}

}  // namespace tandem::detail
