#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

#include "tandem/train/report.h"
#include "train/terminal.h"

namespace tandem::detail {

/// For text that comes before a run has its Console.
void write_to_stdout(const std::string& text);

/// What a run shows on standard output: a line every few seconds, or else a progress bar. Either
/// way a validation, a skipped step and the last step get lines that stay.
class Console {
 public:
  explicit Console(const train::ReportOptions& options);
  ~Console();
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;

  void say(const std::string& line);
  /// The keys of its validation start with "val_".
  void show(const train::StepMetrics& metrics);

 private:
  using Time = std::chrono::steady_clock::time_point;

  void draw_bar(std::int64_t step, const std::string& figures);

  std::int64_t steps_;
  std::string items_;
  std::optional<Terminal> terminal_;
  bool has_bar_;
  bool is_drawn_ = false;
  std::int64_t first_step_ = 0;
  Time after_first_step_;
  Time last_shown_;
};

}  // namespace tandem::detail
