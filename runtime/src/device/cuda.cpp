#include <c10/cuda/CUDAStream.h>

#include "device/device.h"

namespace tandem::detail {

c10::Device gpu_device(int index) { return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)}; }

int gpu_index(c10::Device device) { return device.is_cuda() ? device.index() : -1; }

Stream compute_stream(c10::Device device) {
  if (!device.is_cuda()) return {};
  return {c10::cuda::getCurrentCUDAStream(device.index()).stream()};
}

}  // namespace tandem::detail
