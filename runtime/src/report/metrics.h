#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace tandem::detail::report {

struct Reading {
  std::int64_t step = 0;
  /// NaN where the file has null.
  double value = 0;
};

/// By step, with each step once.
using Series = std::vector<Reading>;

/// What a metrics.jsonl holds. Truth values are 0 and 1.
struct RunMetrics {
  std::map<std::string, Series> by_key;
  std::int64_t first_step = 0;
  std::int64_t last_step = 0;
  /// Lines that are no step's metrics, such as one that a crash cut short.
  std::int64_t unread_lines = 0;
};

/// Throws if the file has no step.
RunMetrics read_metrics(const std::filesystem::path& path);

/// Its values, without the NaNs.
std::vector<double> values_of(const Series& series);

}  // namespace tandem::detail::report
