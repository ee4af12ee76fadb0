#include "report/chart.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <limits>
#include <map>
#include <ranges>
#include <sstream>
#include <utility>

#include "report/text.h"
#include "tandem/error.h"

namespace tandem::detail::report {
namespace {

constexpr double kChartWidth = 560, kChartHeight = 250;
constexpr double kLeft = 56, kRight = kChartWidth - 22, kTop = 10, kBottom = kChartHeight - 24;
constexpr std::int64_t kColumns = 240;
constexpr std::size_t kMostDots = 40;
constexpr std::size_t kColours = 4;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// The readings of one key that fall into one column of the chart.
struct Bin {
  double mean() const { return sum / count; }
  double step() const { return step_sum / count; }

  double count = 0;
  double sum = 0;
  double step_sum = 0;
  double low = kInfinity;
  double high = -kInfinity;
  std::int64_t nulls = 0;
};

struct Line {
  std::string key;
  std::map<std::int64_t, Bin> bins;
};

struct Axis {
  double at(double value) const { return from + ((value - low) / (high - low) * (to - from)); }

  double low = 0;
  double high = 0;
  double from = 0;
  double to = 0;
};

class Drawing {
 public:
  Drawing(const Chart& chart, const RunMetrics& run)
      : run_(run), steps_per_column_(((run.last_step - run.first_step) / kColumns) + 1) {
    for (const auto& key : chart.keys) {
      if (const auto found = run.by_key.find(key); found != run.by_key.end())
        lines_.push_back({key, bin(found->second)});
    }
    const double margin = run.first_step == run.last_step ? 1 : 0;
    x_ = {static_cast<double>(run.first_step) - margin, static_cast<double>(run.last_step) + margin,
          kLeft, kRight};
    y_ticks_ = value_ticks(chart.from_zero);
    y_ = {y_ticks_.front(), y_ticks_.back(), kBottom, kTop};
    out_ << std::fixed << std::setprecision(1);
  }

  std::string html(const std::string& title) {
    if (lines_.empty()) return {};
    out_ << "<figure><figcaption><h2>" << escaped(title) << "</h2>";
    for (std::size_t i = 0; i < lines_.size(); ++i)
      out_ << "<span class='key c" << i % kColours << "'>" << escaped(lines_[i].key) << "</span>";
    out_ << "</figcaption><svg role='img' aria-label='" << escaped(title) << "' viewBox='0 0 "
         << kChartWidth << ' ' << kChartHeight << "'>";
    draw_axes();
    for (std::size_t i = 0; i < lines_.size(); ++i) {
      out_ << "<g class='c" << i % kColours << "'>";
      draw_line(lines_[i]);
      out_ << "</g>";
    }
    draw_tooltips();
    out_ << "</svg></figure>\n";
    return out_.str();
  }

 private:
  std::map<std::int64_t, Bin> bin(const Series& series) const {
    std::map<std::int64_t, Bin> bins;
    for (const auto& [step, value] : series) {
      auto& bin = bins[(step - run_.first_step) / steps_per_column_];
      if (std::isnan(value)) {
        ++bin.nulls;
        continue;
      }
      ++bin.count;
      bin.sum += value;
      bin.step_sum += static_cast<double>(step);
      bin.low = std::min(bin.low, value);
      bin.high = std::max(bin.high, value);
    }
    return bins;
  }

  std::vector<double> value_ticks(bool from_zero) const {
    double low = from_zero ? 0 : kInfinity;
    double high = from_zero ? 0 : -kInfinity;
    for (const auto& line : lines_) {
      for (const auto& [column, bin] : line.bins) {
        low = std::min(low, bin.low);
        high = std::max(high, bin.high);
      }
    }
    if (low > high) return round_ticks(0, 1, 4);
    // Ticks must differ in their four digits.
    const double least = std::abs(high) > 1e-30 ? std::abs(high) / 100 : 1;
    return round_ticks(low, std::max(high, low + least), 4);
  }

  void draw_axes() {
    for (const double tick : y_ticks_) {
      out_ << "<path class='rule' d='M" << kLeft << ' ' << y_.at(tick) << 'H' << kRight
           << "'/><text class='y' x='" << kLeft - 8 << "' y='" << y_.at(tick) + 4 << "'>"
           << as_figure(tick) << "</text>";
    }
    for (const double tick : round_ticks(x_.low, std::max(x_.high, x_.low + 5), 5)) {
      if (tick < x_.low || tick > x_.high) continue;
      const bool needs_all_digits = x_.high - x_.low < x_.high / 100;
      out_ << "<text class='x' x='" << x_.at(tick) << "' y='" << kChartHeight - 6 << "'>"
           << (needs_all_digits ? concat(std::llround(tick)) : as_figure(tick)) << "</text>";
    }
  }

  /// A column with nothing but nulls breaks the line, and any null is marked.
  void draw_line(const Line& line) {
    std::vector<Bin> segment;
    for (const auto& [column, bin] : line.bins) {
      if (bin.nulls > 0) {
        const auto [first, last] = steps_of(column);
        out_ << "<path class='null' d='M" << x_.at(static_cast<double>(first + last) / 2) << ' '
             << kTop << "v10'/>";
      }
      if (bin.count > 0) {
        segment.push_back(bin);
      } else {
        draw_segment(std::exchange(segment, {}), line.bins.size() <= kMostDots);
      }
    }
    draw_segment(segment, line.bins.size() <= kMostDots);
  }

  void draw_segment(const std::vector<Bin>& bins, bool dotted) {
    if (bins.empty()) return;
    const auto point = [&](const Bin& bin, double value) {
      out_ << x_.at(bin.step()) << ',' << y_.at(value) << ' ';
    };
    if (steps_per_column_ > 1) {
      out_ << "<polygon points='";
      for (const auto& bin : bins) point(bin, bin.high);
      for (const auto& bin : std::views::reverse(bins)) point(bin, bin.low);
      out_ << "'/>";
    }
    out_ << "<polyline points='";
    for (const auto& bin : bins) point(bin, bin.mean());
    out_ << "'/>";
    if (!dotted && bins.size() > 1) return;
    for (const auto& bin : bins)
      out_ << "<circle r='2.5' cx='" << x_.at(bin.step()) << "' cy='" << y_.at(bin.mean()) << "'/>";
  }

  void draw_tooltips() {
    std::map<std::int64_t, std::string> texts;
    for (const auto& line : lines_) {
      for (const auto& [column, bin] : line.bins) {
        auto& text = texts[column] += "\n" + escaped(line.key) + ":";
        if (bin.count > 0) text += " " + as_figure(bin.mean());
        if (bin.low < bin.high)
          text += concat(" (", as_figure(bin.low), " to ", as_figure(bin.high), ")");
        if (bin.nulls > 0) text += concat(" not finite in ", bin.nulls, " step(s)");
      }
    }
    for (const auto& [column, text] : texts) {
      const auto [first, last] = steps_of(column);
      const double left = std::max(kLeft - 4, x_.at(static_cast<double>(first) - 0.5));
      const double right = std::min(kRight + 4, x_.at(static_cast<double>(last) + 0.5));
      out_ << "<rect x='" << left << "' y='" << kTop << "' width='" << right - left << "' height='"
           << kBottom - kTop << "'><title>"
           << (first == last ? concat("step ", first) : concat("steps ", first, " to ", last))
           << text << "</title></rect>";
    }
  }

  std::pair<std::int64_t, std::int64_t> steps_of(std::int64_t column) const {
    const auto first = run_.first_step + (column * steps_per_column_);
    return {first, std::min(first + steps_per_column_ - 1, run_.last_step)};
  }

  const RunMetrics& run_;
  std::int64_t steps_per_column_;
  std::vector<Line> lines_;
  std::vector<double> y_ticks_;
  Axis x_;
  Axis y_;
  std::ostringstream out_;
};

}  // namespace

std::string draw_chart(const Chart& chart, const RunMetrics& run) {
  return Drawing(chart, run).html(chart.title);
}

}  // namespace tandem::detail::report
