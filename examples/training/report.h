#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "training/event_file.h"
#include "training/metrics_file.h"

namespace training {

/// What every trainer knows of a step.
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
  /// Keys that start with "val_", if the step ends with a validation.
  Metrics validation;
};

/// The most memory that this process has had resident.
double peak_rss_mib();

/// What a run shows and writes. On a rank that is not `active` it does nothing.
class Report {
 public:
  /// Without a `folder` it only shows. `items` are what is counted, such as "tokens".
  Report(bool active, const std::filesystem::path& folder, std::int64_t steps, std::string items);

  void say(const std::string& line) const;
  /// Says that the next step will be the one after `step`. If the run has `rolled_back` to there,
  /// the metrics so far are kept under another name.
  void start_after(std::int64_t step, bool rolled_back = false) const;
  void add(const StepMetrics& metrics);
  /// For a validation of the weights of `step`, outside training.
  void add_validation(std::int64_t step, const Metrics& validation) const;
  /// Returns once all that was added is on the disk.
  void sync() const;

 private:
  using Clock = std::chrono::steady_clock;

  void write(const StepMetrics& metrics) const;

  bool active_;
  std::int64_t steps_;
  std::string items_;
  std::optional<MetricsFile> file_;
  std::optional<EventFile> events_;
  std::int64_t first_step_ = 0;
  Clock::time_point after_first_step_;
  Clock::time_point last_shown_;
};

}  // namespace training
