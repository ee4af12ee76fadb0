#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "io/safetensors.h"
#include "tandem/weights.h"

// Parameters that files hold as several tensors, each with a run of their elements.
namespace tandem::detail {

/// The stored tensors that hold one parameter, in the order of its elements. Most have one.
using StoredParts = std::vector<StoredTensor>;

/// What `parts` returns, if it is set. Throws unless that is nothing, or has all the elements.
std::vector<WeightPart> parts_of(const WeightParts& parts, const std::string& name,
                                 at::IntArrayRef shape);

/// Takes the tensor `name` out of `stored`, or else its `parts`, by the names that `stored` has for
/// them. Returns nothing if neither is there. Throws if both are, if some parts are missing, or if
/// they cannot be loaded into a tensor of this kind.
StoredParts take_stored(StoredTensors& stored, const std::string& name, at::ScalarType dtype,
                        at::IntArrayRef shape, const std::vector<WeightPart>& parts,
                        const std::function<std::string(const std::string&)>& rename = {});

/// `count` elements of `part` from `begin` on, which are the parameter's from `place` on.
struct StoredPiece {
  const StoredTensor* part;
  std::int64_t begin;
  std::int64_t count;
  std::int64_t place;

  /// In the stored dtype, on the host.
  at::Tensor read() const;
};

/// The parameter's `count` elements from `begin` on, in order and in pieces that can be staged.
std::vector<StoredPiece> pieces_of(const StoredParts& parts, std::int64_t begin,
                                   std::int64_t count);

}  // namespace tandem::detail
