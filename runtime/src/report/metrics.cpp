#include "report/metrics.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <limits>

#include "io/json.h"
#include "tandem/error.h"

namespace tandem::detail::report {
namespace {

constexpr std::size_t kLongestLine = 1 << 16;
constexpr std::size_t kMostKeys = 256;
constexpr std::uint64_t kLastStep = std::uint64_t{1} << 48;

bool is_step(const Json& line) {
  const auto step = line.find("step");
  return step != line.end() && step->is_number_unsigned() && *step <= kLastStep;
}

void add_line(RunMetrics& run, const Json& line) {
  const auto step = line["step"].get<std::int64_t>();
  run.first_step = std::min(run.first_step, step);
  run.last_step = std::max(run.last_step, step);
  for (const auto& [key, value] : line.items()) {
    if (key == "step" || value.is_string() || value.is_structured()) continue;
    auto number = std::numeric_limits<double>::quiet_NaN();
    if (value.is_boolean()) number = value.get<bool>() ? 1 : 0;
    // Trainers compute in fp32. Within its range, no axis can overflow.
    if (value.is_number() && std::abs(value.get<double>()) <= std::numeric_limits<float>::max())
      number = value.get<double>();
    run.by_key[key].push_back({step, number});
  }
}

void keep_last_of_each_step(Series& series) {
  std::ranges::stable_sort(series, {}, &Reading::step);
  const auto same = [](const Reading& one, const Reading& other) { return one.step == other.step; };
  series.erase(series.begin(), std::unique(series.rbegin(), series.rend(), same).base());
}

}  // namespace

RunMetrics read_metrics(const std::filesystem::path& path) {
  std::ifstream file;
  if (std::filesystem::is_regular_file(path)) file.open(path);
  if (!file.is_open())
    throw Error("cannot read '", path.string(), "'; pass the folder that a trainer had as --out");

  // Line by line, since a long run's file has no limit on its size.
  RunMetrics run{.first_step = kLastStep};
  std::string text(kLongestLine + 1, 0);
  while (file.getline(text.data(), std::ssize(text))) {
    const Json line = parse_json_or_null(std::string_view(text).substr(0, text.find('\0')));
    if (is_step(line)) {
      add_line(run, line);
    } else if (text.front() != 0) {
      ++run.unread_lines;
    }
    if (run.by_key.size() > kMostKeys)
      throw Error("'", path.string(), "' has more than ", kMostKeys, " keys; remove some");
  }
  if (file.bad()) throw Error("cannot read '", path.string(), "' to its end");
  if (!file.eof())
    throw Error("'", path.string(), "' has a line of over ", kLongestLine, " bytes; remove it");
  if (run.by_key.empty())
    throw Error("'", path.string(), "' has no step's metrics; try again after the first step");
  for (auto& [key, series] : run.by_key) keep_last_of_each_step(series);
  return run;
}

std::vector<double> values_of(const Series& series) {
  std::vector<double> values;
  for (const auto& reading : series) {
    if (!std::isnan(reading.value)) values.push_back(reading.value);
  }
  return values;
}

}  // namespace tandem::detail::report
