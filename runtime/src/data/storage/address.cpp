#include "data/storage/address.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <utility>

#include "io/text.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

using Names = std::vector<std::string>;

constexpr std::size_t kLongestPattern = 1 << 20;
constexpr int kDeepestBraces = 16;

std::optional<std::int64_t> range_number(std::string_view text) {
  if (text.size() > 18) return {};
  return to_number<std::int64_t>(text);
}

class BraceExpansion {
 public:
  BraceExpansion(std::string_view pattern, std::size_t most)
      : pattern_(pattern), rest_(pattern), most_(most) {}

  Names all() {
    if (pattern_.size() > kLongestPattern) refuse("is longer than the limit of 1 MiB");
    Names names = sequence(0);
    while (!rest_.empty()) {
      if (!rest_.starts_with("::")) refuse("has a } without a {");
      rest_.remove_prefix(2);
      append(names, sequence(0));
    }
    return names;
  }

 private:
  [[noreturn]] void refuse(const std::string& reason) const {
    throw Error("the pattern '", without_secrets(pattern_).substr(0, 300), "' ", reason);
  }

  // Counts all that is built on the way, so that time has a bound as well.
  void count_towards_limit(std::size_t names, std::size_t bytes) {
    built_bytes_ += bytes;
    if (names > most_ || built_bytes_ > 512 * most_)
      refuse(concat("is past the limit of ", most_, " names, or they are too long"));
  }

  void append(Names& names, Names more) {
    count_towards_limit(names.size() + more.size(), sizeof(std::string) * more.size());
    for (auto& name : more) names.push_back(std::move(name));
  }

  Names product(Names heads, Names tails) {
    if (heads == Names{""}) return tails;
    if (tails == Names{""}) return heads;
    std::size_t bytes = sizeof(std::string) * heads.size() * tails.size();
    for (const auto& head : heads) bytes += head.size() * tails.size();
    for (const auto& tail : tails) bytes += tail.size() * heads.size();
    count_towards_limit(heads.size() * tails.size(), bytes);
    Names names;
    for (const auto& head : heads) {
      for (const auto& tail : tails) names.push_back(head + tail);
    }
    return names;
  }

  // Text and groups, up to what ends them at this depth.
  Names sequence(int depth) {
    Names names = {""};
    std::string text;
    bool in_brackets = false;  // as an IPv6 host is
    while (!rest_.empty()) {
      const char next = rest_.front();
      if (next == '}' || (depth > 0 ? next == ',' : !in_brackets && rest_.starts_with("::"))) break;
      rest_.remove_prefix(1);
      if (next == '{') {
        names = product(std::move(names), product({std::exchange(text, {})}, group(depth + 1)));
      } else if (next == '\\' && !rest_.empty()) {
        text += rest_.front();
        rest_.remove_prefix(1);
      } else {
        if (next == '[' || next == ']') in_brackets = next == '[';
        text += next;
      }
    }
    return product(std::move(names), {text});
  }

  // What follows a {.
  Names group(int depth) {
    if (depth > kDeepestBraces)
      refuse(concat("nests braces deeper than the limit of ", kDeepestBraces));
    const auto start = rest_;
    Names names;
    for (int items = 1;; ++items) {
      append(names, sequence(depth));
      if (rest_.empty()) refuse("has a { without a }");
      const bool closed = rest_.front() == '}';
      rest_.remove_prefix(1);
      if (!closed) continue;
      if (items > 1) return names;
      if (auto steps = range(start.substr(0, start.size() - rest_.size() - 1))) return *steps;
      return product(product({"{"}, std::move(names)), {"}"});
    }
  }

  std::optional<Names> range(std::string_view text) {
    const auto dots = text.find("..");
    if (dots == std::string_view::npos) return {};
    const auto more_dots = text.find("..", dots + 2);
    const auto from = text.substr(0, dots);
    const auto to = text.substr(dots + 2, more_dots - dots - 2);
    const bool letters =
        from.size() == 1 && to.size() == 1 && is_letter(from[0]) && is_letter(to[0]);
    const auto first = letters ? from[0] : range_number(from);
    const auto last = letters ? to[0] : range_number(to);
    const auto step =
        more_dots == std::string_view::npos ? 1 : range_number(text.substr(more_dots + 2));
    if (!first || !last || !step) return {};

    const auto is_padded = [](std::string_view end) {
      return end.size() > 1 && (end.starts_with('0') || end.starts_with("-0"));
    };
    const auto width = is_padded(from) || is_padded(to) ? std::max(from.size(), to.size()) : 0;
    const auto stride = std::max<std::int64_t>(1, std::abs(*step)) * (*last < *first ? -1 : 1);
    const auto count = ((*last - *first) / stride) + 1;
    count_towards_limit(count, sizeof(std::string) * count);
    Names names;
    for (std::int64_t i = 0; i < count; ++i) {
      const auto value = *first + (i * stride);
      auto name = letters ? std::string(1, static_cast<char>(value)) : std::to_string(value);
      if (name.size() < width) name.insert(value < 0 ? 1 : 0, width - name.size(), '0');
      if (!letters || is_letter(name[0])) names.push_back(std::move(name));
    }
    return names;
  }

  std::string_view pattern_;
  std::string_view rest_;
  std::size_t most_;
  std::size_t built_bytes_ = 0;
};

}  // namespace

std::string scheme_of(std::string_view address) {
  const auto end = address.find("://");
  if (end == std::string_view::npos) return {};
  const auto scheme = address.substr(0, end);
  return std::ranges::all_of(scheme, is_alphanumeric) ? lower_case(scheme) : "";
}

std::string without_secrets(std::string_view address) {
  const auto scheme_end = address.find("://");
  if (scheme_end == std::string_view::npos) return std::string(address);
  auto rest = address.substr(scheme_end + 3);
  // A password may hold a slash or a question mark that nobody has encoded.
  const auto at = rest.rfind('@');
  if (at != std::string_view::npos && rest.find_first_of(":@") < rest.find('/')) {
    // Or else the @ is in the query, and what follows it may be secret too.
    rest = rest.find('?') < at ? "..." : rest.substr(at + 1);
  }
  if (scheme_of(address) != "s3") rest = rest.substr(0, rest.find_first_of("?#"));
  const auto later = rest.find("://");
  return concat(address.substr(0, scheme_end + 3),
                later == std::string_view::npos ? rest : rest.substr(0, later),
                later == std::string_view::npos ? "" : "...");
}

std::vector<std::string> expand_braces(std::string_view pattern, std::size_t most) {
  return BraceExpansion(pattern, most).all();
}

}  // namespace tandem::detail
