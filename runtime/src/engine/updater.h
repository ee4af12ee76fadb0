#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "engine/clipping_check.h"
#include "engine/optimizers.h"
#include "engine/pass_driver.h"
#include "engine/step_totals.h"
#include "tandem/engine.h"

namespace tandem::detail {

/// Turns gradients into new weights. It sums a step's losses and their weights, normalises and
/// clips the gradients, decides whether to skip the step, and runs the optimizers.
class Updater {
 public:
  /// `passes` outlives it.
  Updater(PassDriver& passes, const EngineOptions& options)
      : passes_(passes), totals_(passes.world(), options) {}

  StepTotals& totals() { return totals_; }

  // These are Engine's calls of the same names. All ranks make them.
  void backward(const at::Tensor& loss, const at::Tensor& weight);
  void finish_gradients();
  StepStats step(const Optimizers& optimizers);

  /// Waits for the results of all steps, and throws if one of them must stop the job.
  void check_all_steps();

 private:
  PassDriver& passes_;
  StepTotals totals_;
  std::optional<ClippingCheck> clipping_check_;
};

}  // namespace tandem::detail
