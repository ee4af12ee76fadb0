#pragma once

#include <ATen/ops/empty.h>

#include <cstddef>
#include <cstring>
#include <span>

namespace tandem::detail {

/// A few bytes as a tensor on `device`, without a wait for the work that is queued there.
inline at::Tensor upload(std::span<const std::byte> bytes, c10::Device device) {
  const auto host =
      at::empty({std::ssize(bytes)}, at::dtype(at::kByte).pinned_memory(device.is_cuda()));
  std::memcpy(host.data_ptr(), bytes.data(), bytes.size());
  return host.to(device, at::kByte, /*non_blocking=*/true);
}

}  // namespace tandem::detail
