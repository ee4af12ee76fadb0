#pragma once

#include <functional>
#include <istream>
#include <string>
#include <vector>

namespace tandem::detail {

struct TomlSetting {
  std::string key;
  /// As a command line would spell them. There is one, unless it is a list.
  std::vector<std::string> values;
  bool is_list = false;
};

/// Reads the file of --config, which is flat TOML, and passes on each setting in order. Errors name
/// the line, those of `take` too.
void read_toml_settings(std::istream& input, const std::function<void(const TomlSetting&)>& take);

}  // namespace tandem::detail
