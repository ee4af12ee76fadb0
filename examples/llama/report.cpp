#include "report.h"

#include <algorithm>
#include <cerrno>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>
#include <sstream>
#include <system_error>

#include "tandem/error.h"

namespace llama {
namespace {

namespace fs = std::filesystem;
using tandem::detail::concat;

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

Report::Report(bool active, const fs::path& folder, std::int64_t steps)
    : active_(active), steps_(steps) {
  if (!active || folder.empty()) return;
  path_ = folder / "metrics.jsonl";
  std::error_code error;
  fs::create_directories(folder, error);
  if (!error && fs::is_regular_file(path_) && fs::file_size(path_) > 0) {
    fs::path earlier = path_;
    for (int i = 1; fs::exists(earlier); ++i) earlier = folder / concat("metrics.", i, ".jsonl");
    fs::rename(path_, earlier, error);
    if (!error) say("earlier metrics are now in " + earlier.string());
  }
  if (!error) file_.open(path_);
  if (!error && !file_) error.assign(errno, std::generic_category());
  if (error) throw tandem::Error("--out: cannot write '", path_.string(), "': ", error.message());
}

void Report::say(const std::string& line) const {
  if (active_) std::cout << line << '\n' << std::flush;
}

void Report::add(const StepMetrics& metrics) {
  if (file_.is_open()) write(metrics);
  const auto now = Clock::now();
  if (metrics.step == 1) after_first_step_ = now;
  if (metrics.step > 1 && metrics.step < steps_ && !metrics.val_loss && !metrics.skipped &&
      now - last_shown_ < std::chrono::seconds(3)) {
    return;
  }
  last_shown_ = now;
  const double per_step = metrics.step == 1
                              ? metrics.step_ms / 1000
                              : std::chrono::duration<double>(now - after_first_step_).count() /
                                    static_cast<double>(metrics.step - 1);
  std::ostringstream line;
  line << std::fixed << "step " << std::setw(static_cast<int>(concat(steps_).size()))
       << metrics.step << '/' << steps_ << "  loss " << std::setprecision(4) << metrics.loss << "  "
       << std::setprecision(0) << metrics.tokens_per_s << " tokens/s  "
       << as_clock(per_step * static_cast<double>(steps_ - metrics.step)) << " left";
  if (metrics.skipped) line << "  skipped: not finite";
  if (metrics.val_loss) line << "\nvalidation loss " << std::setprecision(4) << *metrics.val_loss;
  say(line.str());
}

void Report::write(const StepMetrics& metrics) {
  nlohmann::ordered_json line = {{"step", metrics.step},
                                 {"loss", metrics.loss},
                                 {"grad_norm", metrics.grad_norm},
                                 {"lr", metrics.lr},
                                 {"skipped", metrics.skipped},
                                 {"step_ms", metrics.step_ms},
                                 {"data_wait_ms", metrics.data_wait_ms},
                                 {"tokens_per_s", metrics.tokens_per_s},
                                 {"peak_rss_mib", metrics.peak_rss_mib}};
  if (metrics.peak_device_mib) line["peak_device_mib"] = *metrics.peak_device_mib;
  if (metrics.val_loss) line["val_loss"] = *metrics.val_loss;
  if (!(file_ << line.dump() << '\n' << std::flush)) {
    throw tandem::Error("cannot write '", path_.string(),
                        "': ", std::generic_category().message(errno));
  }
}

void Report::show_sample(std::string text) const {
  std::ranges::replace_if(
      text, [](char byte) { return (byte < ' ' || byte > '~') && byte != '\n' && byte != '\t'; },
      '?');
  say("sample:\n" + text);
}

}  // namespace llama
