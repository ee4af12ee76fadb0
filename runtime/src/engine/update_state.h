#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "engine/loss_history.h"

namespace tandem::detail {

/// What the updater carries from step to step, and checkpoints therefore hold.
struct UpdateState {
  /// Scalars on the device. The scale is 1 unless the compute dtype is fp16.
  at::Tensor loss_scale;
  at::Tensor steps_at_scale;
  /// The calls of `step`, skipped or not. The random bits of stochastic rounding follow from it.
  std::int64_t updates = 0;
  /// These cover the steps whose results the host has checked.
  int skipped_in_a_row = 0;
  LossHistory history;
};

}  // namespace tandem::detail
