#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace tandem::detail {

/// A hash of every element of `values`, taken as fp32, which are those of a flattened tensor from
/// `begin` on. The results for a tensor's parts add up to that for the whole, however it is split
/// and on whichever device. Checkpoints hold it, so it can never change.
std::uint64_t fingerprint_of(const at::Tensor& values, std::int64_t begin);

}  // namespace tandem::detail
