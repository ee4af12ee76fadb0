#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>

namespace tandem::detail {

/// Empty if it is not set.
inline std::string environment_variable(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// TMPDIR, or else /tmp.
inline std::filesystem::path temporary_folder() {
  const auto folder = environment_variable("TMPDIR");
  return folder.empty() ? std::filesystem::path("/tmp") : std::filesystem::path(folder);
}

}  // namespace tandem::detail
