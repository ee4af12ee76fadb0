#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace tandem::train {

/// Values by key, in the order in which they are written.
using Metrics = std::vector<std::pair<std::string, std::variant<bool, std::int64_t, double>>>;

/// What a trainer knows of a step.
struct StepMetrics {
  std::int64_t step = 0;
  double loss = 0;
  double grad_norm = 0;
  double lr = 0;
  bool skipped = false;
  double step_ms = 0;
  double data_wait_ms = 0;
  /// Of whatever the trainer counts.
  double items_per_s = 0;
  /// Of the rank that has most.
  double peak_rss_mib = 0;
  std::optional<double> peak_device_mib;
  double exposed_comm_ms = 0;
  std::optional<double> mfu;
  /// The program's own. No key is one of the above, or starts with "val_".
  Metrics own;
  /// If the step ends with a validation. A key is written after "val_", unless it starts with that.
  Metrics validation;
  /// The share of the computed tokens that are padding, if the data has tokens.
  std::optional<double> padding;
};

struct ReportOptions {
  /// For metrics.jsonl and tensorboard/. Without one, steps are only shown.
  std::filesystem::path folder;
  /// The step at which the run ends.
  std::int64_t steps = 0;
  /// What is counted, such as "tokens".
  std::string items = "samples";
  /// A progress bar, or else a line every few seconds. Unset, it is a bar if the output of this
  /// program, or of the mpirun that started it, is a terminal.
  std::optional<bool> bar;
};

/// What a run shows on standard output, and writes to metrics.jsonl and for TensorBoard. All calls
/// are local, and only those of rank 0 show or write anything.
class Report {
 public:
  Report(int rank, ReportOptions options);
  ~Report();
  Report(const Report&) = delete;
  Report& operator=(const Report&) = delete;

  /// Prints a line, above the progress bar if there is one.
  void say(const std::string& line);
  /// Says that the next step will be the one after `step`, and drops the metrics of later ones. If
  /// the run starts anew or has `rolled_back` to there, those so far are kept under another name.
  void start_after(std::int64_t step, bool rolled_back = false);
  /// Throws, on any rank, if two values would have the same key.
  void add(const StepMetrics& metrics);
  /// For a validation of the weights of `step`, outside training. It is printed as JSON.
  void add_validation(std::int64_t step, const Metrics& validation);
  /// Returns once all that was added is on the disk. Call it before saving a checkpoint.
  void sync();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tandem::train
