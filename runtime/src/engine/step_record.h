#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <utility>

#include "backend.h"
#include "engine/recorder.h"
#include "engine/step_result.h"

namespace tandem::detail {

/// A step's result while it is being copied from the device. StepStats reads it.
class StepRecord {
 public:
  /// `pinned` holds the result once `copied` is reached.
  StepRecord(at::Tensor skip, std::shared_ptr<void> pinned, std::unique_ptr<Event> copied)
      : skip_(std::move(skip)), pinned_(std::move(pinned)), copied_(std::move(copied)) {}

  /// On the device: exactly 1 if the update is skipped, else 0.
  const at::Tensor& skip() const { return skip_; }
  /// The first call waits for the copy, and frees the pinned memory for another step.
  const StepResult& result();
  void set_stalls(Stalls stalls) { stalls_ = std::move(stalls); }
  double stalled_seconds();

 private:
  at::Tensor skip_;
  std::shared_ptr<void> pinned_;
  std::unique_ptr<Event> copied_;
  StepResult result_{};
  Stalls stalls_;
  Seconds stalled_{};
};

}  // namespace tandem::detail
