#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "schedule/layout.h"

namespace tandem::detail {

/// A floating-point parameter of a unit.
struct Parameter {
  /// The module's own tensor.
  at::Tensor tensor;
  /// Its dtype in forward and backward.
  at::ScalarType dtype = at::kFloat;
  /// Its paths from the model; several if it is tied. Known from `attach` on.
  std::vector<std::string> names;
  std::vector<std::int64_t> shape;
  /// A hash of some starting values, for the ranks to compare.
  std::uint64_t initial_hash = 0;
  Layout::Slot slot{};

  /// Its part of this rank's shard, and that tensor's version after the engine last wrote to it.
  at::Tensor slice;
  std::int64_t slice_version = 0;

  /// Whether it required a gradient when this step began.
  bool trained = false;
  /// Its part of the unit's gradient shard, if trained.
  at::Tensor slice_gradient;
  /// Whether the open gradient buffer holds a gradient for it.
  bool written = false;
  /// Whether it got a gradient in this step: on this rank, and after `finish_gradients` on any.
  bool used = false;

  const std::string& name() const { return names.front(); }
};

/// A buffer or an integer parameter, which is not sharded.
struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};

}  // namespace tandem::detail
