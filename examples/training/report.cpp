#include "training/report.h"

#include <fstream>
#include <iomanip>
#include <iostream>
#include <sstream>
#include <utility>

#include "tandem/disk_call.h"
#include "tandem/error.h"
#include "training/text.h"

namespace training {
namespace {

namespace fs = std::filesystem;

std::string as_clock(double seconds) {
  const auto whole = static_cast<std::int64_t>(seconds);
  const auto two_digits = [](std::int64_t value) { return concat(value / 10, value % 10); };
  const auto minutes =
      whole < 3600 ? concat(whole / 60) : concat(whole / 3600, ":", two_digits(whole / 60 % 60));
  return concat(minutes, ":", two_digits(whole % 60));
}

}  // namespace

// getrusage would report the launcher's peak if that was higher.
double peak_rss_mib() {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("VmHWM:")) return std::stod(line.substr(6)) / 1024;
  }
  return 0;
}

Report::Report(bool active, const fs::path& folder, std::int64_t steps, std::string items)
    : active_(active), steps_(steps), items_(std::move(items)) {
  if (!active || folder.empty()) return;
  file_.emplace(folder / "metrics.jsonl");
  events_.emplace(folder / "tensorboard");
}

void Report::say(const std::string& line) const {
  if (!active_) return;
  const fs::path stream = "/dev/stdout";
  const tandem::DiskCall call("write", stream);
  std::cout << line << '\n' << std::flush;
}

void Report::start_after(std::int64_t step, bool rolled_back) const {
  const auto earlier = file_ ? file_->rewind(step, rolled_back) : fs::path();
  if (!earlier.empty()) say("earlier metrics are now in " + earlier.string());
  if (!events_) return;
  if (!earlier.empty()) events_->set_aside(earlier.stem().extension());
  events_->rewind(step);
}

void Report::add(const StepMetrics& metrics) {
  write(metrics);
  const auto now = Clock::now();
  const bool is_first = first_step_ == 0;
  if (is_first) {
    first_step_ = metrics.step;
    after_first_step_ = now;
  }
  if (!is_first && metrics.step < steps_ && metrics.validation.empty() && !metrics.skipped &&
      now - last_shown_ < std::chrono::seconds(3)) {
    return;
  }
  last_shown_ = now;
  const double per_step = is_first
                              ? metrics.step_ms / 1000
                              : std::chrono::duration<double>(now - after_first_step_).count() /
                                    static_cast<double>(metrics.step - first_step_);
  std::ostringstream line;
  line << std::fixed << "step " << std::setw(static_cast<int>(concat(steps_).size()))
       << metrics.step << '/' << steps_ << "  loss " << std::setprecision(4) << metrics.loss << "  "
       << std::setprecision(0) << metrics.items_per_s << ' ' << items_ << "/s  "
       << as_clock(per_step * static_cast<double>(steps_ - metrics.step)) << " left";
  if (metrics.skipped)
    line << (metrics.items_per_s > 0 ? "  skipped: not finite" : "  skipped: nothing counts");
  const char* before = "\nvalidation ";
  for (const auto& [key, value] : metrics.validation) {
    line << std::exchange(before, "  ") << key.substr(key.find('_') + 1) << ' '
         << std::setprecision(4);
    std::visit([&](auto each) { line << each; }, value);
  }
  say(line.str());
}

void Report::write(const StepMetrics& metrics) const {
  if (!file_) return;
  Metrics line = {{"loss", metrics.loss},
                  {"grad_norm", metrics.grad_norm},
                  {"lr", metrics.lr},
                  {"skipped", metrics.skipped},
                  {"step_ms", metrics.step_ms},
                  {"data_wait_ms", metrics.data_wait_ms},
                  {"exposed_comm_ms", metrics.exposed_comm_ms},
                  {items_ + "_per_s", metrics.items_per_s},
                  {"peak_rss_mib", metrics.peak_rss_mib}};
  if (metrics.peak_device_mib) line.emplace_back("peak_device_mib", *metrics.peak_device_mib);
  if (metrics.mfu) line.emplace_back("mfu", *metrics.mfu);
  line.insert(line.end(), metrics.validation.begin(), metrics.validation.end());
  file_->add(metrics.step, line);
  if (events_) events_->add(metrics.step, line);
}

void Report::add_validation(std::int64_t step, const Metrics& validation) const {
  say(metrics_line(step, validation));
  if (file_) file_->amend(step, validation);
  if (events_) events_->amend(step, validation);
}

void Report::sync() const {
  if (file_) file_->sync();
  if (events_) events_->sync();
}

}  // namespace training
