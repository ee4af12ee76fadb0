#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace training {

/// Values by key, in the order in which they are written.
using Metrics = std::vector<std::pair<std::string, std::variant<bool, std::int64_t, double>>>;

/// As a line of the file, without its end.
std::string metrics_line(std::int64_t step, const Metrics& metrics);

/// A run's metrics.jsonl, in which each step has one line.
class MetricsFile {
 public:
  explicit MetricsFile(std::filesystem::path path) : path_(std::move(path)) {}

  /// Drops the lines after `step`, which are about to be made again. From step 0 they may be
  /// another run's, so the file gets a numbered name, which is returned. From a later step, a copy
  /// does if `keep_copy` is set.
  std::filesystem::path rewind(std::int64_t step, bool keep_copy = false) const;
  void add(std::int64_t step, const Metrics& metrics) const;
  /// Sets values in the line of `step`, which is made if there is none.
  void amend(std::int64_t step, const Metrics& metrics) const;
  /// Returns once the lines are on the disk.
  void sync() const;

 private:
  std::filesystem::path path_;
};

}  // namespace training
