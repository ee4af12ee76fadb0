#include "train/toml_settings.h"

#define TOML_ENABLE_FORMATTERS 0
// toml++ asserts on some malformed table headers, which it goes on to refuse with an error.
#define TOML_ASSERT(condition) static_assert(true)
#include <toml++/toml.h>

#include <map>
#include <string_view>
#include <vector>

#include "io/text.h"

namespace tandem::detail {
namespace {

constexpr std::size_t kLargestTomlFile = 1 << 20;
// This also limits how deeply dotted keys nest, which toml++ does not.
constexpr std::size_t kLongestTomlLine = 4096;
constexpr const char* kSettingRule =
    R"(write name = value, with a number, true, false or a "string" as the value)";

std::string flag_text(const toml::node& value) {
  if (const auto* text = value.as_string()) return text->get();
  if (const auto* whole = value.as_integer()) return format_exact(whole->get());
  if (const auto* real = value.as_floating_point()) return format_exact(real->get());
  if (const auto* truth = value.as_boolean()) return truth->get() ? "true" : "false";
  throw Error(kSettingRule);
}

TomlSetting setting_of(const std::string& key, const toml::node& value) {
  const auto* list = value.as_array();
  if (list == nullptr) return {key, {flag_text(value)}};
  TomlSetting setting{.key = key, .is_list = true};
  for (const auto& item : *list) setting.values.push_back(flag_text(item));
  return setting;
}

toml::table parse_toml(std::string_view text) {
  const auto lines = split_text(text, '\n');
  for (std::size_t i = 0; i < lines.size(); ++i) {
    if (lines[i].size() > kLongestTomlLine)
      throw Error("--config, line ", i + 1, ": it is over ", kLongestTomlLine, " bytes long");
  }
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    const std::size_t number = error.source().begin.line;
    const auto line = number - 1 < lines.size() ? lines[number - 1] : "";
    if (error.description().find("cannot redefine") != std::string_view::npos) {
      const auto key = trimmed(line.substr(0, line.find('=')));
      throw Error("--config, line ", number, ": ", excerpt(key), " is set twice");
    }
    throw Error("--config, line ", number, ": ", kSettingRule, " (", error.description(), ")");
  }
}

}  // namespace

void read_toml_settings(std::istream& input, const std::function<void(const TomlSetting&)>& take) {
  std::string bytes(kLargestTomlFile + 1, '\0');
  bytes.resize(input.read(bytes.data(), std::ssize(bytes)).gcount());
  if (bytes.size() > kLargestTomlFile) throw Error("--config: the file is over 1 MiB");
  std::string_view text;
  try {
    text = utf8_text(bytes);
  } catch (const Error& error) {
    throw Error("--config: ", error.what());
  }

  const auto table = parse_toml(text);
  std::multimap<std::size_t, std::string> keys_by_line;
  for (const auto& [key, value] : table) keys_by_line.emplace(key.source().begin.line, key.str());
  for (const auto& [number, key] : keys_by_line) {
    try {
      take(setting_of(key, *table.get(key)));
    } catch (const Error& error) {
      throw Error("--config, line ", number, ": ", error.what());
    }
  }
}

}  // namespace tandem::detail
