#pragma once

#include <optional>
#include <span>
#include <string_view>

namespace tandem::detail {

/// A GPU's published figures. Rates are per second and dense; those of links are in one direction.
struct Gpu {
  /// What --gpu calls it.
  std::string_view name;
  /// Words of its CUDA device name.
  std::string_view model;
  std::string_view variant;
  double half_flops;
  /// Without TF32, which libtorch leaves off for matrix products.
  double float_flops;
  /// The fp32 lanes of one multiprocessor, each of which does two of those in a cycle.
  int lanes;
  double memory_gib;
  double memory_bandwidth;
  /// To the other GPUs of its node: NVLink, or PCIe for a card.
  double link_bandwidth;
  /// Of the network adapter that each GPU has in NVIDIA's own servers of that generation.
  double network_bandwidth;
  /// To the host's memory, over PCIe.
  double host_bandwidth;
  /// Whether it multiplies in FP8, which has twice the peak of half precision.
  bool has_fp8;
};

std::span<const Gpu> known_gpus();

/// Null for an unknown GPU or a part of one.
const Gpu* find_gpu(std::string_view cuda_device_name);

/// The dense peak, in operations per second. None for an unknown GPU or a part of one.
std::optional<double> peak_flops(std::string_view cuda_device_name, bool half_precision);

}  // namespace tandem::detail
