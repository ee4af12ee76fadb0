#include "train/console.h"

#include <algorithm>
#include <filesystem>
#include <iomanip>
#include <iostream>
#include <utility>
#include <variant>

#include "io/text.h"
#include "tandem/disk_call.h"

namespace tandem::detail {
namespace {

constexpr const char* kEraseLine = "\r\x1b[K";
// Up a line and down again. The cursor then waits at the start of the bar, so a warning replaces
// the bar and is not itself replaced. And Open MPI 5 passes on only whole lines.
constexpr const char* kBackToLineStart = "\x1b[A\r\n";

std::string as_clock(double seconds) {
  const auto whole = static_cast<std::int64_t>(seconds);
  const auto two_digits = [](std::int64_t value) { return concat(value / 10, value % 10); };
  const auto minutes =
      whole < 3600 ? concat(whole / 60) : concat(whole / 3600, ":", two_digits(whole / 60 % 60));
  return concat(minutes, ":", two_digits(whole % 60));
}

std::string step_of_all(std::int64_t step, std::int64_t steps) {
  return concat("step ", std::setw(static_cast<int>(concat(steps).size())), step, '/', steps);
}

// A program's own metrics may be of any size, so they get digits and not decimals.
std::string own_figures(const train::Metrics& metrics) {
  std::string text;
  for (const auto& [key, value] : metrics) {
    const auto digits = [](auto each) { return concat(std::setprecision(4), each); };
    text += concat("  ", key, ' ', std::visit(digits, value));
  }
  return text;
}

std::string validation_figures(const train::Metrics& metrics) {
  std::string text;
  for (const auto& [key, value] : metrics) {
    const auto decimals = [](auto each) { return concat(std::fixed, std::setprecision(4), each); };
    text += concat(text.empty() ? "\nvalidation " : "  ", key.substr(key.find('_') + 1), ' ',
                   std::visit(decimals, value));
  }
  return text;
}

}  // namespace

void write_to_stdout(const std::string& text) {
  const std::filesystem::path stream = "/dev/stdout";
  const DiskCall call("write", stream);
  std::cout << text << std::flush;
}

Console::Console(const train::ReportOptions& options)
    : steps_(options.steps),
      items_(options.items),
      terminal_(Terminal::find()),
      has_bar_(options.bar.value_or(terminal_.has_value())) {}

Console::~Console() {  // NOLINT(bugprone-exception-escape)
  if (is_drawn_) write_to_stdout(concat(kEraseLine, kBackToLineStart));
}

void Console::say(const std::string& line) {
  write_to_stdout(concat(std::exchange(is_drawn_, false) ? kEraseLine : "", line, '\n'));
}

void Console::show(const train::StepMetrics& metrics) {
  const auto now = std::chrono::steady_clock::now();
  const bool is_first = first_step_ == 0;
  if (is_first) {
    first_step_ = metrics.step;
    after_first_step_ = now;
  }
  const bool stays = metrics.step >= steps_ || !metrics.validation.empty() || metrics.skipped;
  const std::chrono::milliseconds pause(has_bar_ ? 100 : 3000);
  const bool lacks_bar = has_bar_ && !is_drawn_;
  if (!is_first && !stays && !lacks_bar && now - last_shown_ < pause) return;
  last_shown_ = now;

  const double per_step = metrics.step > first_step_
                              ? std::chrono::duration<double>(now - after_first_step_).count() /
                                    static_cast<double>(metrics.step - first_step_)
                              : metrics.step_ms / 1000;
  const auto steps_left = std::max<std::int64_t>(0, steps_ - metrics.step);
  auto figures =
      concat("  loss ", format_fixed(metrics.loss, 4), "  ", format_fixed(metrics.items_per_s, 0),
             ' ', items_, "/s  ", as_clock(per_step * static_cast<double>(steps_left)), " left",
             own_figures(metrics.own));
  if (const double padding = metrics.padding.value_or(0); padding > 0)
    figures += "  padding " + format_fixed(padding, 3);
  if (metrics.skipped)
    figures += metrics.items_per_s > 0 ? "  skipped: not finite" : "  skipped: nothing counts";
  if (has_bar_ && !stays) {
    draw_bar(metrics.step, figures);
  } else {
    say(step_of_all(metrics.step, steps_) + figures + validation_figures(metrics.validation));
  }
}

void Console::draw_bar(std::int64_t step, const std::string& figures) {
  const int known = terminal_ ? terminal_->columns() : 0;
  // A line that wraps could not be erased.
  const std::int64_t room = (known > 0 ? known : 80) - 1;
  const auto count = step_of_all(step, steps_);
  const auto cells =
      std::clamp<std::int64_t>(room - std::ssize(count) - std::ssize(figures) - 3, 10, 30);
  const auto done = cells * step / steps_;
  auto line =
      concat(count, " [", std::string(done, '#'), std::string(cells - done, '-'), ']', figures);
  // Two spaces come before each figure, and a part of one would mislead.
  if (std::ssize(line) > room) line.resize(std::min<std::size_t>(line.rfind("  ", room), room));
  write_to_stdout(concat(kEraseLine, line, kBackToLineStart));
  is_drawn_ = true;
}

}  // namespace tandem::detail
