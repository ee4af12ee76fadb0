// Lays out a run's page: headline figures, charts and the timeline.
#include <algorithm>
#include <cmath>
#include <filesystem>
#include <iostream>
#include <map>
#include <numeric>
#include <set>
#include <sstream>
#include <string_view>

#include "checkpoint/folder.h"
#include "io/output_file.h"
#include "report/chart.h"
#include "report/metrics.h"
#include "report/style.h"
#include "report/text.h"
#include "report/timeline.h"
#include "tandem/error.h"
#include "tandem/log.h"
#include "tandem/tool.h"

namespace tandem::detail::report {
namespace {

namespace fs = std::filesystem;

// Every page starts with this, which tells an earlier report from other files.
constexpr std::string_view kPageStart =
    "<!DOCTYPE html>\n<html lang='en'><head><meta charset='utf-8'>"
    "<meta name='viewport' content='width=device-width, initial-scale=1'>"
    "<meta http-equiv='Content-Security-Policy' "
    "content=\"default-src 'none'; style-src 'unsafe-inline'\"><title>";

/// Such as tokens_per_s.
std::vector<std::string> rate_keys(const RunMetrics& run) {
  std::vector<std::string> keys;
  for (const auto& [key, series] : run.by_key) {
    if (key.ends_with("_per_s")) keys.push_back(key);
  }
  return keys;
}

std::vector<Chart> main_charts(const RunMetrics& run) {
  return {{"Loss", {"loss", "val_loss"}, false},
          {"Throughput", rate_keys(run)},
          {"Peak memory of a rank, MiB", {"peak_rss_mib", "peak_device_mib"}},
          {"Time of a step, ms", {"step_ms", "exposed_comm_ms", "data_wait_ms"}}};
}

/// One for each key that is not yet shown.
std::vector<Chart> further_charts(const RunMetrics& run) {
  std::set<std::string> shown = {"skipped"};
  for (const auto& chart : main_charts(run)) shown.insert(chart.keys.begin(), chart.keys.end());
  const std::map<std::string, std::string> titles = {
      {"grad_norm", "Gradient norm"},
      {"lr", "Learning rate"},
      {"mfu", "Share of the device's peak rate"},
      {"padding", "Share of padding among the tokens"},
      {"val_accuracy", "Validation accuracy"}};
  std::vector<Chart> charts;
  for (const auto& [key, series] : run.by_key) {
    if (!shown.contains(key))
      charts.push_back({titles.contains(key) ? titles.at(key) : key, {key}});
  }
  return charts;
}

std::vector<double> values_of_key(const RunMetrics& run, const std::string& key) {
  const auto found = run.by_key.find(key);
  return found == run.by_key.end() ? std::vector<double>() : values_of(found->second);
}

double total_of(const RunMetrics& run, const std::string& key) {
  const auto all = values_of_key(run, key);
  return std::accumulate(all.begin(), all.end(), 0.0);
}

double median(std::vector<double> all) {
  std::ranges::sort(all);
  return std::midpoint(all[(all.size() - 1) / 2], all[all.size() / 2]);
}

std::string headline_figures(const RunMetrics& run) {
  std::string html;
  const auto add = [&](const std::string& name, const std::string& figure) {
    html += concat("<div><dt>", escaped(name), "</dt><dd>", figure, "</dd></div>");
  };
  for (const auto& [key, series] : run.by_key) {
    const double last = series.back().value;
    if (key == "loss" || key.starts_with("val_"))
      add("last " + key, std::isnan(last) ? "not finite" : as_figure(last));
  }
  for (const auto& key : rate_keys(run)) {
    if (const auto all = values_of_key(run, key); !all.empty())
      add("median " + key, as_figure(median(all)));
  }
  if (const auto all = values_of_key(run, "step_ms"); !all.empty())
    add("median step", as_duration(median(all)));
  const auto add_share = [&](const char* name, const char* key) {
    const double whole = total_of(run, "step_ms");
    if (whole > 0 && run.by_key.contains(key))
      add(name, as_figure(std::round(1000 * total_of(run, key) / whole) / 10) + "%");
  };
  add_share("waiting for ranks", "exposed_comm_ms");
  add_share("waiting for data", "data_wait_ms");
  const bool on_gpus = run.by_key.contains("peak_device_mib");
  if (const auto all = values_of_key(run, on_gpus ? "peak_device_mib" : "peak_rss_mib");
      !all.empty()) {
    const double mib = std::ranges::max(all);
    add(on_gpus ? "peak device memory" : "peak resident memory",
        mib < 4096 ? as_figure(std::round(mib)) + " MiB" : as_figure(mib / 1024) + " GiB");
  }
  return "<dl>" + html + "</dl>\n";
}

std::string describe_steps(const RunMetrics& run) {
  auto text = concat("Steps ", run.first_step, " to ", run.last_step);
  if (const double time = total_of(run, "step_ms"); time > 0) text += " in " + as_duration(time);
  if (const double skipped = total_of(run, "skipped"); skipped > 0)
    text += concat(", ", as_figure(skipped), " of them skipped");
  return text;
}

std::string notice(const std::string& text) {
  log::warning(text);
  return "<p class='notice'>" + escaped(text) + "</p>\n";
}

std::string draw_page(const fs::path& folder) {
  const auto run = read_metrics(folder / "metrics.jsonl");
  std::string notices;
  if (run.unread_lines > 0)
    notices +=
        notice(concat(run.unread_lines, " line(s) of metrics.jsonl are damaged and left out"));
  std::string timeline =
      "<figure class='timeline'><h2>No timeline</h2><p>The run has not written a "
      "timeline.json.</p></figure>\n";
  try {
    if (fs::exists(folder / "timeline.json")) timeline = draw_timeline(folder / "timeline.json");
  } catch (const Error& error) {
    timeline.clear();
    notices += notice(error.what());
  }

  const auto name = escaped(fs::canonical(folder).filename().string());
  std::ostringstream page;
  page << kPageStart << name << " - Tandem</title><style>" << kReportStyle
       << "</style></head>\n<body><h1>" << name << "</h1><p>" << describe_steps(run) << "</p>\n"
       << notices << headline_figures(run) << "<main>";
  for (const auto& chart : main_charts(run)) page << draw_chart(chart, run);
  page << timeline;
  for (const auto& chart : further_charts(run)) page << draw_chart(chart, run);
  page << "</main><p>Charts are by step; point at one for its values. Where steps share a column, "
          "the line is their mean and the band their range. A red mark is a value that was not "
          "finite.</p></body></html>\n";
  return page.str();
}

void write_page(const fs::path& path, const std::string& page) try {
  std::error_code ignored;
  // A pipe or a terminal can be neither truncated nor synced.
  if (fs::is_other(path, ignored)) {
    append_file(path, page);
  } else {
    write_file(path, page);
  }
} catch (const Error& error) {
  throw Error(error.what(), "; name another file with --out");
}

}  // namespace
}  // namespace tandem::detail::report

void tandem::tool::write_report(const std::string& folder, const std::string& to) {
  namespace report = detail::report;
  const auto path =
      to.empty() ? std::filesystem::path(folder) / "report.html" : std::filesystem::path(to);
  detail::check_outside_checkpoints(path);
  detail::check_replaceable(path, "report", report::kPageStart);
  report::write_page(path, report::draw_page(folder));
  std::cout << path.string() << '\n';
}
