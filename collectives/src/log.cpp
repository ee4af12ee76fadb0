#include "tandem/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

#include <cstdlib>
#include <filesystem>
#include <memory>

#include "tandem/disk_call.h"

namespace tandem::log {
namespace {

// Never destroyed, so that the watchdog can still report while the process exits.
spdlog::logger& logger() {
  static auto* const instance = [] {
    auto* made =
        new spdlog::logger("tandem", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
    made->set_pattern("tandem %^%l%$: %v");
    if (const char* name = std::getenv("TANDEM_LOG")) {
      // An unknown name reads as "off", which would hide the cause of a failure.
      const auto level = spdlog::level::from_str(name);
      if (level <= spdlog::level::err) made->set_level(level);
    }
    return made;
  }();
  return *instance;
}

void write_line(spdlog::level::level_enum level, std::string_view message) {
  if (!logger().should_log(level)) return;
  const std::filesystem::path stream = "/dev/stderr";
  const DiskCall call("write", stream);
  logger().log(level, spdlog::string_view_t(message.data(), message.size()));
}

}  // namespace

void set_level(Level level) {
  constexpr spdlog::level::level_enum kLevels[] = {spdlog::level::debug, spdlog::level::info,
                                                   spdlog::level::warn, spdlog::level::err};
  logger().set_level(kLevels[static_cast<int>(level)]);
}

void debug(std::string_view message) { write_line(spdlog::level::debug, message); }
void info(std::string_view message) { write_line(spdlog::level::info, message); }
void warning(std::string_view message) { write_line(spdlog::level::warn, message); }
void error(std::string_view message) { write_line(spdlog::level::err, message); }

}  // namespace tandem::log
