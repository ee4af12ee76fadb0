#pragma once

#include <algorithm>

#include "tandem/world.h"

namespace tandem::vision::detail {

/// The decoding threads of a rank that has `cores` and computes with `threads`.
constexpr int workers_for(int cores, DeviceKind device, int threads) {
  // With a GPU, one thread launches kernels and one serves NCCL. The compute threads are idle.
  const int busy = device == DeviceKind::kCuda ? 2 : threads;
  return std::clamp(cores - busy, 2, 32);
}

}  // namespace tandem::vision::detail
