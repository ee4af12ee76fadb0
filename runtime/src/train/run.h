#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tandem/train/learning_rate.h"
#include "tandem/train/meter.h"
#include "tandem/train/trainer.h"
#include "train/best_validation.h"
#include "train/step_log.h"
#include "train/step_probes.h"

namespace tandem::detail {

/// A Trainer's objects and its loop, for any way of computing gradients. All ranks make every call
/// but the accessors.
class TrainingRun {
 public:
  struct Task {
    /// Runs forward and backward on a step's micro-batches.
    std::function<void(Step&)> accumulate;
    train::Callbacks callbacks;
  };

  TrainingRun(World& world, const train::Flags& flags, const train::Data& data,
              train::TrainerOptions options);

  /// Returns the status to exit with.
  int fit(torch::nn::Module& model, Task task);
  void evaluate(const std::function<void()>& function);
  /// Local.
  void stop() { wants_stop_ = true; }

  World& world() { return world_; }
  Engine& engine() { return engine_; }
  const train::Flags& flags() const { return flags_; }
  train::Report& report() { return report_; }
  std::int64_t step() const { return step_; }
  /// That of the validation under way, or else that of the step.
  train::Meter& meter() { return is_validating_ ? validation_meter_ : step_meter_; }
  RunSettings settings() const;

 private:
  static constexpr const char* kEmaEntry = "ema";

  std::unique_ptr<Checkpoints> claim_outputs();
  /// Throws if the run in --out was trained with another --optimizer, and records this one.
  void keep_optimizer();
  void set_up_updates();
  /// These go on from the newest checkpoint in --out, and say whether there was one.
  bool load_and_resume();
  bool resume();
  void announce_resume(bool resumed, const std::string& earlier_schedule,
                       const std::string& earlier_aux_loss);

  /// False if the job must now exit as pre-empted.
  bool take_steps(StepProbes& probes);
  void take_step(Step& step, StepLog& steps, StepProbes& probes);
  /// False if the job has been asked to stop, and has saved.
  bool save_as_due(StepLog& steps);
  bool is_due(std::int64_t interval) const;
  bool can_validate() const;
  train::Metrics validate();
  /// Waits for the last checkpoint, refuses weights that are of no use, and exports.
  void finish();
  bool exports() const;
  /// Names the best checkpoint, and loads it if there will be an export.
  void turn_to_best();
  /// Has `write` fill `folder`, if that is set. Where that would ruin an earlier export, it writes
  /// beside it, and says so in `spared`.
  void write_export(const std::string& folder, const char* what, std::vector<std::string>& spared,
                    const std::function<void(const std::string&)>& write);
  /// Whether `folder` holds weights that those of a diverged run would replace.
  bool would_ruin_an_export(const std::string& folder);

  World& world_;
  train::Loaders loaders_;
  train::Flags flags_;
  train::TrainerOptions options_;
  train::LearningRate learning_rate_;
  std::string schedule_;
  /// The coefficient in words, as checkpoints hold it.
  std::string aux_loss_;
  BestValidation best_;
  /// Null without --out.
  std::unique_ptr<Checkpoints> checkpoints_;
  train::Report report_;
  Engine engine_;
  train::Meter step_meter_;
  train::Meter validation_meter_;

  torch::nn::Module* model_ = nullptr;
  Task task_;
  std::shared_ptr<torch::optim::Optimizer> optimizer_;
  /// Each group's learning rate over the schedule's.
  std::vector<double> rate_factors_;
  std::optional<train::Ema> ema_;
  std::int64_t step_ = 0;
  /// That of the weights, once the best checkpoint has been loaded.
  std::optional<std::int64_t> earlier_step_;
  /// Whether this step is the best so far, and has yet to be saved.
  bool is_best_ = false;
  /// Of this job's steps that have been reported.
  std::int64_t skipped_ = 0;
  std::int64_t updates_ = 0;
  /// This rank's wish, and what the ranks have agreed on.
  bool wants_stop_ = false;
  bool is_stopping_ = false;
  bool is_evaluating_ = false;
  bool is_validating_ = false;
};

}  // namespace tandem::detail
