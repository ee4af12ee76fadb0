#include "report/text.h"

#include <cmath>
#include <iomanip>

#include "io/text.h"

namespace tandem::detail::report {

std::string escaped(std::string_view text) {
  std::string safe;
  for (const char each : text) {
    switch (each) {
      case '&': safe += "&amp;"; break;
      case '<': safe += "&lt;"; break;
      case '>': safe += "&gt;"; break;
      case '"': safe += "&quot;"; break;
      case '\'': safe += "&#39;"; break;
      default: safe += static_cast<unsigned char>(each) < ' ' ? ' ' : each;
    }
  }
  return safe;
}

std::string as_figure(double value) {
  const double size = std::abs(value);
  if (size < 9999.5 || size >= 1e12) return concat(std::setprecision(4), value + 0.0);
  if (size < 1e6) return as_figure(value / 1e3) + "k";
  return size < 1e9 ? as_figure(value / 1e6) + "M" : as_figure(value / 1e9) + "G";
}

std::string as_duration(double milliseconds) {
  const auto in = [&](double unit, const char* name) {
    return concat(std::setprecision(3), milliseconds / unit, " ", name);
  };
  if (milliseconds < 999.5) return in(1, "ms");
  if (milliseconds < 120e3) return in(1e3, "s");
  if (milliseconds < 7200e3) return in(60e3, "min");
  return milliseconds < 72 * 3600e3 ? in(3600e3, "h") : in(24 * 3600e3, "days");
}

std::string as_percent(double fraction) { return format_fixed(100 * fraction, 3) + "%"; }

std::vector<double> round_ticks(double low, double high, int count) {
  const double rough = (high - low) / count;
  const double power = std::pow(10, std::floor(std::log10(rough)));
  const double digit = rough / power;
  const double interval = power * (digit > 7 ? 10 : digit > 3 ? 5 : digit > 1.4 ? 2 : 1);
  const double first = std::floor(low / interval);
  std::vector<double> ticks;
  for (int i = 0; i < 2 || (ticks.back() < high && i < 3 * count); ++i)
    ticks.push_back((first + i) * interval);
  return ticks;
}

}  // namespace tandem::detail::report
