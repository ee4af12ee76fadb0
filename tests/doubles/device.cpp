// In place of runtime/src/device/cuda.cpp. Once a GPU is in use, CPU tensors are its memory.
#include "device/device.h"

#include <atomic>

namespace tandem::detail {
namespace {

std::atomic<int> gpu_in_use = -1;

}  // namespace

c10::Device gpu_device(int index) {
  gpu_in_use = index;
  return c10::kCPU;
}

int gpu_index(c10::Device device) { return device.is_cpu() ? gpu_in_use.load() : -1; }

Stream compute_stream(c10::Device /*device*/) { return {}; }

}  // namespace tandem::detail
