#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <utility>

#include "tandem/train/report.h"

namespace tandem::detail {

/// As a line of the file, without its end.
std::string metrics_line(std::int64_t step, const train::Metrics& metrics);

/// A run's metrics.jsonl, in which each step has one line.
class MetricsFile {
 public:
  explicit MetricsFile(std::filesystem::path path) : path_(std::move(path)) {}

  /// Drops the lines after `step`, which are about to be made again. From step 0 they may be
  /// another run's, so the file gets a numbered name, which is returned. From a later step, a copy
  /// does if `keep_copy` is set.
  std::filesystem::path rewind(std::int64_t step, bool keep_copy = false) const;
  void add(std::int64_t step, const train::Metrics& metrics) const;
  /// Sets values in the line of `step`, which is made if there is none.
  void amend(std::int64_t step, const train::Metrics& metrics) const;
  /// Returns once the lines are on the disk.
  void sync() const;

 private:
  std::filesystem::path path_;
};

}  // namespace tandem::detail
