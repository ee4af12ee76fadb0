#pragma once

#include <c10/core/Device.h>

#include "world_state.h"

// All that the runtime asks of c10::cuda. CMake picks the file that defines it.
namespace tandem::detail {

/// Where the tensors of a GPU live.
c10::Device gpu_device(int index);
/// The GPU that computes on tensors of this device, or -1. Kernels are chosen by this and not by
/// `is_cuda`, since the tests emulate a GPU on CPU tensors.
int gpu_index(c10::Device device);
/// The stream on which libtorch queues the calling thread's work.
Stream compute_stream(c10::Device device);

inline bool is_gpu(c10::Device device) { return gpu_index(device) >= 0; }

inline c10::Device tensor_device(WorldState& world) {
  if (world.device_kind() == DeviceKind::kCpu) return c10::kCPU;
  return gpu_device(world.backend().device_index());
}

inline Stream compute_stream(WorldState& world) { return compute_stream(tensor_device(world)); }

}  // namespace tandem::detail
