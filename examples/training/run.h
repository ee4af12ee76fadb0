#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tandem/checkpoints.h"
#include "tandem/data_loader.h"
#include "tandem/engine.h"
#include "tandem/metrics.h"
#include "tandem/trace.h"
#include "training/flags.h"
#include "training/learning_rate.h"
#include "training/report.h"

namespace training {

struct RunOptions {
  /// What a step's weight counts, such as "tokens".
  std::string items;
  /// Of forward and backward, for the MFU; 0 if unknown.
  double flops_per_item = 0;
  double default_lr = 1e-3;
  /// What must not change on resuming, beside the loader's order.
  std::map<std::string, std::string> settings;
  /// What goes with the weights, in checkpoints and exports.
  std::map<std::string, std::string> files;
  /// The files and folders that the run reads, which no output may replace.
  std::vector<std::string> inputs;
};

/// All that surrounds the steps of training: the learning rate, metrics, validation, checkpoints,
/// pre-emption and the export. All ranks make every call.
///
/// On a GPU it reports a step once the next is queued, so that the device always has work.
class Run {
 public:
  /// Returns keys that start with "val_". Empty if there is nothing to validate on.
  using Validate = std::function<Metrics()>;

  /// Claims --out and checks the other outputs, so it comes before any slow work.
  Run(tandem::World& world, Flags flags, RunOptions options);

  const Report& report() const { return report_; }

  /// Goes on from the newest checkpoint in --out, and says whether there was one. `loader` must
  /// hand out --steps steps in one loop.
  bool resume(tandem::Engine& engine, torch::optim::Optimizer& optimizer,
              tandem::DataLoader& loader);

  /// Takes the remaining steps, or with --eval-only just validates; then exports. `accumulate` runs
  /// forward and backward on a step's batches. Returns the status to exit with.
  int train(const std::function<void(tandem::Step&)>& accumulate, const Validate& validate);

 private:
  /// A step that has been queued and not reported.
  struct Pending {
    /// Those that the host knows without waiting.
    StepMetrics metrics;
    tandem::StepStats stats;
    tandem::Timestamp start;
    tandem::Timestamp end;
  };

  /// False if the job must now exit as pre-empted.
  bool take_steps(const std::function<void(tandem::Step&)>& accumulate, const Validate& validate);
  /// Sets the learning rate.
  void begin_step();
  /// Validates, reports and saves as is due. False if the job must now exit as pre-empted.
  bool end_step(const tandem::StepStats& stats, const Validate& validate);
  /// Makes the step that has just been queued the pending one, and reports the one before.
  Pending& add_pending(const tandem::StepStats& stats);
  /// Waits for the pending step, if there is one, and reports it. Local.
  void flush();
  /// Waits for the last checkpoint, refuses weights that are of no use, and exports.
  void finish();
  bool is_due(std::int64_t interval) const;
  void write_trace();

  tandem::World& world_;
  Flags flags_;
  RunOptions options_;
  LearningRate learning_rate_;
  std::string schedule_;
  Report report_;
  std::optional<tandem::Checkpoints> checkpoints_;
  tandem::Engine* engine_ = nullptr;
  torch::optim::Optimizer* optimizer_ = nullptr;
  tandem::DataLoader* loader_ = nullptr;
  std::optional<tandem::Trace> trace_;
  std::int64_t first_traced_ = 0;
  std::int64_t step_ = 0;
  /// Of this job's steps.
  std::int64_t skipped_ = 0;
  std::int64_t updates_ = 0;
  tandem::Timestamp step_start_;
  std::optional<Pending> pending_;
  double waited_before_ = 0;
};

}  // namespace training
