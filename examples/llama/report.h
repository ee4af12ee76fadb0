#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>

namespace llama {

/// A line of metrics.jsonl.
struct StepMetrics {
  std::int64_t step = 0;
  double loss = 0;
  double grad_norm = 0;
  double lr = 0;
  bool skipped = false;
  double step_ms = 0;
  double data_wait_ms = 0;
  double tokens_per_s = 0;
  /// Of the rank that has most.
  double peak_rss_mib = 0;
  std::optional<double> peak_device_mib;
  std::optional<double> val_loss;
};

/// The most memory that this process has had resident.
double peak_rss_mib();

/// What a run shows and writes. On a rank that is not `active` it does nothing.
class Report {
 public:
  /// An earlier run's metrics in `folder` are kept, under a numbered name.
  Report(bool active, const std::filesystem::path& folder, std::int64_t steps);

  void say(const std::string& line) const;
  void add(const StepMetrics& metrics);
  /// Shows bytes that the model made, with those that a terminal might act on replaced.
  void show_sample(std::string text) const;

 private:
  using Clock = std::chrono::steady_clock;

  void write(const StepMetrics& metrics);

  bool active_;
  std::int64_t steps_;
  std::filesystem::path path_;
  std::ofstream file_;
  Clock::time_point after_first_step_;
  Clock::time_point last_shown_;
};

}  // namespace llama
