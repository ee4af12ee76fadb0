#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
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
  /// `passes` outlives it. With offloading it measures the host's memory, so the ranks must meet
  /// before they make a unit.
  Updater(PassDriver& passes, const EngineOptions& options);

  StepTotals& totals() { return totals_; }
  /// What this step's random bits follow from.
  std::uint64_t step_key();

  // These are Engine's calls of the same names. All ranks make them.
  void backward(const at::Tensor& loss, const at::Tensor& weight);
  void finish_gradients();
  StepStats step(const Optimizers& optimizers);

  /// Waits for the results of all steps, and throws if one of them must stop the job.
  void check_all_steps();

 private:
  void normalise_bf16_gradients(const at::Tensor& divisor);
  /// Over pieces of the slices, which pass through the device if they are offloaded.
  void run_pass(const Optimizers& optimizers, const StepTotals::Decision& decision,
                UpdatePass pass);
  void update(const Optimizers& optimizers, const StepTotals::Decision& decision);

  PassDriver& passes_;
  EngineOptions options_;
  StepTotals totals_;
  std::optional<ClippingCheck> clipping_check_;
};

}  // namespace tandem::detail
