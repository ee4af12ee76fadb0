#pragma once

#include <functional>
#include <istream>
#include <string>

namespace tandem::detail {

/// Reads the file of --config, which is flat TOML, and passes on each key in order, with its value
/// as a command line would spell it. Errors name the line, those of `take` too.
void read_toml_settings(
    std::istream& input,
    const std::function<void(const std::string& key, const std::string& value)>& take);

}  // namespace tandem::detail
