#pragma once

#include <cstdint>
#include <string_view>

/// Tandem's log, on standard error. All calls are local to a rank and thread-safe.
namespace tandem::log {

enum class Level : std::uint8_t { kDebug, kInfo, kWarning, kError };

/// Drops messages below `level`. The default is kInfo, or what TANDEM_LOG names (debug, warn, ...).
void set_level(Level level);

void debug(std::string_view message);
void info(std::string_view message);
void warning(std::string_view message);
void error(std::string_view message);

}  // namespace tandem::log
