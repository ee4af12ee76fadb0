#include "device/device.h"

namespace tandem::detail {

c10::Device gpu_device(int /*index*/) { throw Error("this Tandem was built without CUDA"); }

int gpu_index(c10::Device /*device*/) { return -1; }

Stream compute_stream(c10::Device /*device*/) { return {}; }

}  // namespace tandem::detail
