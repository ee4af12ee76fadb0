#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <string>

#include "io/safetensors.h"
#include "tandem/error.h"

// Converts between libtorch's tensors and stored ones.
namespace tandem::detail {

/// From `check_fits`, so that a caller can say where the model's shape came from.
struct ShapeError : Error {
  using Error::Error;
};

/// The most elements that are staged at once.
constexpr std::int64_t kStagedElements = 1 << 20;

/// Throws if the format has no such dtype.
TensorSpec spec_of(const std::string& name, at::ScalarType dtype, at::IntArrayRef shape);
at::ScalarType dtype_of(const TensorSpec& spec);

/// Throws unless `stored`, which is in `source`, can be loaded into a tensor of this kind.
void check_fits(const TensorSpec& stored, const std::string& source, at::ScalarType dtype,
                at::IntArrayRef shape);

/// Reads `count` elements, from `begin` on, into host memory.
using ReadElements = std::function<void(std::int64_t begin, std::int64_t count, void* to)>;

/// Fills `to`, on any device, with the elements of `stored` from `begin` on.
void fill(const at::Tensor& to, const TensorSpec& stored, std::int64_t begin,
          const ReadElements& read);
void fill(const at::Tensor& to, const StoredTensor& stored, std::int64_t begin = 0);

}  // namespace tandem::detail
