#pragma once

#include <charconv>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "tandem/error.h"
#include "training/text.h"

namespace CLI {
class App;
}

namespace training {

/// CLI11's own conversions would read 010 as 8, and let NaN through a range.
template <typename Number>
Number parse_number(const std::string& flag, const std::string& text, Number least, Number most) {
  Number value{};
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, value);
  if (result.ec == std::errc() && result.ptr == end && value >= least && value <= most)
    return value;
  throw tandem::Error(flag, " is '", text, "'; use a ", std::is_integral_v<Number> ? "whole " : "",
                      "number from ", least, " to ", most);
}

/// Nothing for "all".
inline std::optional<int> parse_count_or_all(const std::string& flag, const std::string& text,
                                             int least) {
  if (text == "all") return std::nullopt;
  return parse_number(flag + " (N or all)", text, least, 1'000'000);
}

/// Bytes, from a number with or without a unit such as MB or GiB. K, M, G and T alone are binary.
std::int64_t parse_size(const std::string& flag, const std::string& text);

/// A program's flags, from its command line and from the TOML file that --config names. What a
/// target holds when it is added is the default.
class FlagParser {
 public:
  using Store = std::function<void(const std::string&)>;

  FlagParser(const std::string& program, const std::string& description);
  ~FlagParser();
  FlagParser(const FlagParser&) = delete;
  FlagParser& operator=(const FlagParser&) = delete;

  /// `kind` stands for the value in the help.
  void add(const std::string& flag, const Store& store, const std::string& kind,
           const std::string& help, const std::string& shown_default = "");
  void toggle(const std::string& flag, bool& target, const std::string& help);
  void toggle(const std::string& flag, const std::function<void()>& turn_on,
              const std::string& help);
  /// Text that is not empty.
  void path(const std::string& flag, std::string& target, const std::string& help);
  void choice(const std::string& flag, std::string& target, const std::vector<std::string>& choices,
              const std::string& help);
  template <typename Target, typename Number>
  void number(const std::string& flag, Target& target, Number least, Number most,
              const std::string& help) {
    std::string shown;
    if constexpr (std::is_arithmetic_v<Target>) shown = concat(target);
    add(
        flag,
        [=, &target](const std::string& text) {
          target = Target(parse_number(flag, text, least, most));
        },
        std::is_integral_v<Number> ? "N" : "X", help, shown);
  }
  template <typename Target>
  void count(const std::string& flag, Target& target, std::int64_t least, const std::string& help) {
    number(flag, target, least, std::int64_t{1'000'000'000}, help);
  }
  template <typename Target>
  void real(const std::string& flag, Target& target, const std::string& help) {
    number(flag, target, 0.0, 1e30, help);
  }

  /// False if the user asked for help, which rank 0 has then printed if MPI is running.
  bool parse(int argc, const char* const* argv);

 private:
  std::unique_ptr<CLI::App> app_;
};

}  // namespace training
