#pragma once

#include <string>
#include <vector>

#include "report/metrics.h"

namespace tandem::detail::report {

struct Chart {
  std::string title;
  /// The metrics to draw, of which the run need not have all.
  std::vector<std::string> keys;
  /// If false, the vertical axis spans only the values.
  bool from_zero = true;
};

/// As HTML whose size does not grow with the run's length. Empty if the run has none of the keys.
std::string draw_chart(const Chart& chart, const RunMetrics& run);

}  // namespace tandem::detail::report
