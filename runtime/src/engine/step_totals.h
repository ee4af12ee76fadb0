#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "engine/step_record.h"
#include "engine/update_state.h"
#include "tandem/engine.h"
#include "world_state.h"

namespace tandem::detail {

/// Sums a step's losses, weights and squared gradients over all ranks, and derives the clipping
/// factor and whether to skip. All of it runs on the device, so the host never waits for the step
/// that it is queueing.
class StepTotals {
 public:
  struct Decision {
    /// What to divide the gradients by: normalisation, loss scale and clipping in one.
    at::Tensor divisor;
    std::shared_ptr<StepRecord> record;
  };

  StepTotals(WorldState& world, const EngineOptions& options);

  UpdateState& state() { return state_; }

  /// The gradient that a backward from `loss` starts with: the loss scale.
  at::Tensor loss_gradient(const at::Tensor& loss) const;
  void add(const at::Tensor& loss, const at::Tensor& weight);
  /// The weight times the loss scale, as an fp32 scalar. The caller divides the gradients by it
  /// now, so that the step's divisor only clips. All ranks call it.
  at::Tensor take_normaliser();
  /// `untracked_write` is this rank's flag. Starts the next step's sums. All ranks call it.
  Decision decide(const std::vector<at::Tensor>& gradients, const at::Tensor& untracked_write);

  /// Adds a step's result to the history, and throws if it must stop the job. On a GPU that is the
  /// step before the latest, so as not to wait.
  void check_finished_step();
  /// The same for all steps, which waits for the latest.
  void check_all_steps();

 private:
  void check_oldest_step();
  at::Tensor squared_norm(std::vector<at::Tensor> gradients) const;
  void sum_over_ranks(const at::Tensor& values, const char* operation);
  std::shared_ptr<StepRecord> copy_to_host(const at::Tensor& result, at::Tensor skip);

  WorldState& world_;
  EngineOptions options_;
  at::Tensor loss_;
  at::Tensor weight_;
  bool normalised_ = false;
  UpdateState state_;

  std::array<std::shared_ptr<void>, 2> pinned_;
  std::vector<std::shared_ptr<StepRecord>> unchecked_;
  std::uint64_t steps_ = 0;
};

}  // namespace tandem::detail
