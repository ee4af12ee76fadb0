#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <memory>
#include <vector>

#include "engine/loss_history.h"
#include "engine/step_record.h"
#include "tandem/engine.h"
#include "world_state.h"

namespace tandem::detail {

/// A step's sums, and what all ranks conclude from them. It is all worked out on the device, so the
/// host never waits for the step that it is queueing.
class StepTotals {
 public:
  struct Decision {
    /// What to divide the gradients by: normalisation, loss scale and clipping in one.
    at::Tensor divisor;
    /// Exactly 1 to skip the update, else 0.
    at::Tensor skip;
    std::shared_ptr<StepRecord> record;
  };

  StepTotals(WorldState& world, const EngineOptions& options);

  /// The gradient to start a backward from `loss` with.
  at::Tensor seed(const at::Tensor& loss) const;
  void add(const at::Tensor& loss, const at::Tensor& weight);
  /// Divides the gradients now, rather than through the decision. All ranks call it.
  void normalise(const std::vector<at::Tensor>& gradients);
  /// `root_disturbed` is this rank's flag. Starts the next step's sums. All ranks call it.
  Decision decide(const std::vector<at::Tensor>& gradients, const at::Tensor& root_disturbed);
  /// Throws if the job must not go on. On a GPU it judges the step before the latest.
  void judge();
  /// Judges the latest too, which waits for it.
  void judge_all();

  // What outlasts a step.
  const at::Tensor& loss_scale() const { return loss_scale_; }
  const at::Tensor& steps_at_scale() const { return steps_at_scale_; }
  int& skipped_in_a_row() { return skipped_in_a_row_; }
  /// Of the steps that have been judged.
  LossHistory& history() { return history_; }

 private:
  void judge_oldest();
  at::Tensor squared_norm(std::vector<at::Tensor> gradients) const;
  void sum_over_ranks(const at::Tensor& values, const char* operation);
  std::shared_ptr<StepRecord> send_to_host(const at::Tensor& figures);

  WorldState& world_;
  EngineOptions options_;
  at::Tensor loss_;
  at::Tensor weight_;
  at::Tensor loss_scale_;
  at::Tensor steps_at_scale_;
  bool normalised_ = false;

  std::array<std::shared_ptr<void>, 2> pinned_;
  std::vector<std::shared_ptr<StepRecord>> unjudged_;
  std::uint64_t steps_ = 0;
  int skipped_in_a_row_ = 0;
  LossHistory history_;
};

}  // namespace tandem::detail
