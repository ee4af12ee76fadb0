#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <string>

namespace tandem::detail {

/// How much more memory this process can take before it swaps or is killed.
struct AvailableMemory {
  std::int64_t bytes = std::numeric_limits<std::int64_t>::max();
  /// What sets that, for a message.
  std::string limit;
};

/// The least that the system and each of this process's cgroups (v1 or v2) leave. Cached files
/// count as free. `root` is the folder that holds /proc and /sys; what it does not say sets no
/// limit.
AvailableMemory available_memory(const std::filesystem::path& root);

}  // namespace tandem::detail
