#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <cstdint>
#include <functional>

#include "engine/sharding.h"
#include "world_state.h"

namespace tandem::detail {

class HostMemory;

/// The most elements of a shard that are converted at once where that takes a temporary.
constexpr std::int64_t kShardPiece = std::int64_t{1} << 20;

/// Over which ranks a unit is sharded, and where and in which dtypes this rank stores its part.
struct ShardSpec {
  Sharding sharding;
  at::Device device;
  /// Not implied by `device`, since the tests emulate a GPU on CPU tensors.
  DeviceKind device_kind;
  at::ScalarType compute_dtype = at::kFloat;
  /// Of the shard and the gradient shard.
  at::ScalarType state_dtype = at::kFloat;
  /// Where the shard is, if it is offloaded.
  HostMemory* host = nullptr;
  bool fp8 = false;
  std::int64_t fp8_min_width = 0;
  /// Names the random bits of the present step. Only a bf16 state calls it.
  std::function<std::uint64_t()> step_key;

  bool offloads() const { return host != nullptr; }
  bool has_compute_shard() const { return offloads() || fp8; }
  /// The dtype of a layout's segment of that many bytes an element.
  at::ScalarType dtype_of_width(int width) const {
    if (width == 1) return at::kFloat8_e4m3fn;
    return width == sizeof(float) ? at::kFloat : compute_dtype;
  }
};

}  // namespace tandem::detail
