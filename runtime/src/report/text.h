#pragma once

#include <string>
#include <string_view>
#include <vector>

// The text of a report's page. Whatever comes from a user's files passes through `escaped`.
namespace tandem::detail::report {

/// Safe between tags and in quoted attributes.
std::string escaped(std::string_view text);

/// To four digits, with k, M or G from 10,000 on.
std::string as_figure(double value);
std::string as_duration(double milliseconds);
/// Of a length, for CSS.
std::string as_percent(double fraction);

/// Round values that span `low` to `high`, which must be greater, in about `count` intervals.
std::vector<double> round_ticks(double low, double high, int count);

}  // namespace tandem::detail::report
