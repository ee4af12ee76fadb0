#include "tandem/train/report.h"

#include <algorithm>
#include <set>

#include "io/output_file.h"
#include "io/text.h"
#include "train/console.h"
#include "train/event_file.h"
#include "train/metrics_file.h"

namespace tandem::train {
namespace {

constexpr std::size_t kLongestKey = 200;

Metrics with_validation_keys(Metrics metrics) {
  for (auto& [key, value] : metrics) {
    if (!key.starts_with("val_")) key.insert(0, "val_");
  }
  return metrics;
}

void check_keys(const Metrics& line) {
  std::set<std::string> seen = {"step"};
  for (const auto& [key, value] : line) {
    const auto is_control = [](unsigned char letter) { return letter < ' '; };
    if (key.empty() || key.size() > kLongestKey || std::ranges::any_of(key, is_control)) {
      throw Error("[Report] a metric is called ", detail::excerpt(key), "; use 1 to ", kLongestKey,
                  " characters on one line");
    }
    if (!seen.insert(key).second)
      throw Error("[Report] a step has two metrics called '", key, "'; give yours another name");
  }
}

Metrics line_of(const StepMetrics& metrics, const std::string& items) {
  Metrics line = {{"loss", metrics.loss},
                  {"grad_norm", metrics.grad_norm},
                  {"lr", metrics.lr},
                  {"skipped", metrics.skipped},
                  {"step_ms", metrics.step_ms},
                  {"data_wait_ms", metrics.data_wait_ms},
                  {"exposed_comm_ms", metrics.exposed_comm_ms},
                  {items + "_per_s", metrics.items_per_s},
                  {"peak_rss_mib", metrics.peak_rss_mib}};
  if (metrics.peak_device_mib) line.emplace_back("peak_device_mib", *metrics.peak_device_mib);
  if (metrics.mfu) line.emplace_back("mfu", *metrics.mfu);
  if (metrics.padding &&
      std::ranges::count(metrics.own, "padding", &Metrics::value_type::first) == 0)
    line.emplace_back("padding", *metrics.padding);
  for (const auto& [key, value] : metrics.own) {
    // The last two would otherwise be refused only once the program runs on a GPU.
    if (key.starts_with("val_") || key == "peak_device_mib" || key == "mfu") {
      throw Error("[Report] the name '", key,
                  "' is kept for validations or for Tandem's metrics; give yours another name");
    }
    line.emplace_back(key, value);
  }
  line.insert(line.end(), metrics.validation.begin(), metrics.validation.end());
  check_keys(line);
  return line;
}

}  // namespace

struct Report::State {
  struct Files {
    detail::MetricsFile metrics;
    detail::EventFile events;
  };

  ReportOptions options;
  /// These are on rank 0 alone.
  std::optional<detail::Console> console;
  std::optional<Files> files;
};

Report::Report(int rank, ReportOptions options) : state_(std::make_unique<State>()) {
  const auto& folder = (state_->options = std::move(options)).folder;
  if (rank != 0) return;
  state_->console.emplace(state_->options);
  if (folder.empty()) return;
  detail::make_folder(folder);
  state_->files = State::Files{detail::MetricsFile(folder / "metrics.jsonl"),
                               detail::EventFile(folder / "tensorboard")};
}

Report::~Report() = default;

void Report::say(const std::string& line) {
  if (auto& console = state_->console) console->say(line);
}

void Report::start_after(std::int64_t step, bool rolled_back) {
  const auto& files = state_->files;
  if (!files) return;
  if (const auto earlier = files->metrics.rewind(step, rolled_back); !earlier.empty()) {
    say("earlier metrics are now in " + earlier.string());
    files->events.set_aside(earlier.stem().extension());
  }
  files->events.rewind(step);
}

void Report::add(const StepMetrics& metrics) {
  if (metrics.step < 1) throw Error("[Report] the step is ", metrics.step, "; count from 1");
  auto named = metrics;
  named.validation = with_validation_keys(metrics.validation);
  const auto line = line_of(named, state_->options.items);
  if (const auto& files = state_->files) {
    files->metrics.add(metrics.step, line);
    files->events.add(metrics.step, line);
  }
  if (auto& console = state_->console) console->show(named);
}

void Report::add_validation(std::int64_t step, const Metrics& validation) {
  const auto line = with_validation_keys(validation);
  check_keys(line);
  say(detail::metrics_line(step, line));
  if (const auto& files = state_->files) {
    files->metrics.amend(step, line);
    files->events.amend(step, line);
  }
}

void Report::sync() {
  if (const auto& files = state_->files) {
    files->metrics.sync();
    files->events.sync();
  }
}

}  // namespace tandem::train
