#include "tandem/name_patterns.h"

#include <fnmatch.h>

#include <algorithm>
#include <cstddef>
#include <utility>

#include "io/text.h"

namespace tandem {
namespace {

constexpr std::size_t kMostExamples = 24;

bool differ_only_in_numbers(std::string_view first, std::string_view second) {
  const auto is_number = [](std::string_view part) {
    return detail::to_number<std::size_t>(part).has_value();
  };
  return std::ranges::equal(detail::split_text(first, '.'), detail::split_text(second, '.'),
                            [&](std::string_view a, std::string_view b) {
                              return a == b || (is_number(a) && is_number(b));
                            });
}

}  // namespace

NamePatterns::NamePatterns(std::string option, std::vector<std::string> patterns)
    : option_(std::move(option)), patterns_(std::move(patterns)), has_matched_(patterns_.size()) {
  if (std::ranges::count(patterns_, "") > 0)
    throw Error(option_, " has an empty pattern; use a part of a name, such as 'q_proj'");
}

bool NamePatterns::match(std::string_view name) {
  if (empty()) return false;
  const auto is_like = [&](const std::string& each) { return differ_only_in_numbers(each, name); };
  if (examples_.size() < kMostExamples && std::ranges::none_of(examples_, is_like))
    examples_.emplace_back(name);

  const auto dotted = "." + std::string(name) + ".";
  bool matches = false;
  for (std::size_t i = 0; i < patterns_.size(); ++i) {
    const auto& pattern = patterns_[i];
    const auto start = pattern.starts_with('^') ? "." + pattern.substr(1) : "*." + pattern;
    if (fnmatch((start + ".*").c_str(), dotted.c_str(), 0) == 0) has_matched_[i] = matches = true;
  }
  return matches;
}

void NamePatterns::check_all_matched() const {
  for (std::size_t i = 0; i < patterns_.size(); ++i) {
    if (has_matched_[i]) continue;
    throw Error(option_, " '", patterns_[i],
                "' matches nothing. A pattern matches whole parts of a name, between dots, and may "
                "hold *, ? and [0-9]. ",
                patterns_[i].find(',') == std::string::npos ? "" : "Give each pattern by itself. ",
                examples_.empty() ? "There are no names to match"
                                  : "The names are like " + detail::quoted_list(examples_));
  }
}

}  // namespace tandem
