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
#include "tandem/world.h"

// Reading flags. All calls are local, and their errors name `flag`.
namespace tandem::train {

/// A decimal number from `least` to `most`. 010 is ten, and NaN is in no range.
template <typename Number>
Number parse_number(const std::string& flag, const std::string& text, Number least, Number most) {
  Number value{};
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, value);
  if (result.ec == std::errc() && result.ptr == end && value >= least && value <= most)
    return value;
  throw Error(flag, " is '", text, "'; use a ", std::is_integral_v<Number> ? "whole " : "",
              "number from ", least, " to ", most);
}

/// Nothing for "all".
std::optional<int> parse_count_or_all(const std::string& flag, const std::string& text, int least);

/// Bytes, from a number with or without a unit such as MB or GiB. K, M, G and T alone are binary.
std::int64_t parse_size(const std::string& flag, const std::string& text);

/// The value of --device: "auto", "cpu" or "cuda".
DeviceKind parse_device(const std::string& name);

/// A program's flags, from its command line and from the TOML file that --config names.
///
/// A flag is written like "--seq-len"; in the file it is `seq-len` or `seq_len`. What a target
/// holds when it is added is the default. Targets must live until `parse` has returned.
class FlagParser {
 public:
  using Store = std::function<void(const std::string&)>;

  /// The help shows both.
  explicit FlagParser(const std::string& program, const std::string& description = "");
  ~FlagParser();
  FlagParser(const FlagParser&) = delete;
  FlagParser& operator=(const FlagParser&) = delete;

  /// A flag whose text `store` reads. `kind` stands for the value in the help.
  void add(const std::string& flag, const Store& store, const std::string& kind,
           const std::string& help, const std::string& shown_default = "");
  /// The same for a flag that may be repeated, or be a list in the file. `store` gets each value in
  /// turn. Values on the command line replace all of the file's.
  void add_repeated(const std::string& flag, const Store& store, const std::string& kind,
                    const std::string& help, const std::string& shown_default = "");
  /// Such a flag whose values, none of them empty, replace those in `target`.
  void texts(const std::string& flag, std::vector<std::string>& target, const std::string& kind,
             const std::string& help);
  /// A flag without a value; `true` or `false` in the file.
  void toggle(const std::string& flag, bool& target, const std::string& help);
  void toggle(const std::string& flag, const std::function<void()>& turn_on,
              const std::string& help);
  void text(const std::string& flag, std::string& target, const std::string& help);
  /// Text that is not empty. Unlike other flags, it cannot be given twice with different values.
  void path(const std::string& flag, std::string& target, const std::string& help);
  void choice(const std::string& flag, std::string& target, const std::vector<std::string>& choices,
              const std::string& help);
  /// `target` is a number, a duration, or an optional one.
  template <typename Target, typename Number>
  void number(const std::string& flag, Target& target, Number least, Number most,
              const std::string& help) {
    const auto store = [=, &target](const std::string& text) {
      target = Target(parse_number(flag, text, least, most));
    };
    add(flag, store, std::is_integral_v<Number> ? "N" : "X", help, shown(target));
  }
  /// A whole number from `least` to a billion.
  template <typename Target>
  void count(const std::string& flag, Target& target, std::int64_t least, const std::string& help) {
    number(flag, target, least, std::int64_t{1'000'000'000}, help);
  }
  /// A number that is 0 or more.
  template <typename Target>
  void real(const std::string& flag, Target& target, const std::string& help) {
    number(flag, target, 0.0, 1e30, help);
  }

  /// Has `parse` fail unless `flag`, which has been added, is on the command line or in the file.
  void require(const std::string& flag);
  /// Has `parse` end with `function`, which may throw on flags that contradict each other.
  void check(std::function<void()> function);
  /// Has `add_defaults` add flags. The program's own of the same name win, added before or after.
  void add_missing(const std::function<void()>& add_defaults);

  /// Stores the values. False if the user asked for help instead.
  bool parse(int argc, const char* const* argv);
  /// After `parse`, whether `flag` was on the command line or in the file.
  bool was_given(const std::string& flag) const;
  /// After `parse`, whether `flag` was on the command line.
  bool was_typed(const std::string& flag) const;
  std::string help() const;

 private:
  struct State;

  template <typename Target>
  static std::string shown(const Target& target) {
    if constexpr (std::is_arithmetic_v<Target>) {
      return detail::concat(target);
    } else if constexpr (requires { target.has_value(); }) {
      return target ? shown(*target) : "";
    } else {
      return "";
    }
  }

  std::unique_ptr<State> state_;
};

}  // namespace tandem::train
