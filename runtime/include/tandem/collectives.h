#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

#include "tandem/world.h"

namespace tandem {

enum class ReduceOp : std::uint8_t { kSum, kMean, kMax, kMin };

/// The device on which this rank computes. Local.
at::Device device(const World& world);

/// That device's published peak for dense matrix products, in operations per second, if it is a GPU
/// that Tandem knows. Local.
std::optional<double> peak_flops(const World& world, at::ScalarType dtype);

/// Replaces `tensor`, which may be on any device, with its reduction over all ranks. Half-precision
/// values are reduced in fp32. All ranks call it, with the same shape and dtype.
void all_reduce(World& world, const at::Tensor& tensor, ReduceOp op = ReduceOp::kSum);

/// The tensors of all ranks, stacked by rank along a new first dimension, on the device of `tensor`
/// and without a gradient. All ranks call it, with the same shape and dtype.
at::Tensor all_gather(World& world, const at::Tensor& tensor);

/// Replaces `tensor` with that of rank `root`. All ranks call it, with the same shape and dtype.
void broadcast(World& world, const at::Tensor& tensor, int root = 0);

}  // namespace tandem
