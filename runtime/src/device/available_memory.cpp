#include "device/available_memory.h"

#include <algorithm>
#include <fstream>
#include <optional>
#include <sstream>
#include <string_view>

#include "io/text.h"

namespace tandem::detail {
namespace {

/// The names that a version of cgroups uses.
struct CgroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  /// In memory.stat, before the counts that include the cgroups below.
  const char* prefix;
};

constexpr CgroupFiles kCgroupV1{"sys/fs/cgroup/memory", "memory.limit_in_bytes",
                                "memory.usage_in_bytes", "total_"};
constexpr CgroupFiles kCgroupV2{"sys/fs/cgroup", "memory.max", "memory.current", ""};

// The number that follows `key` on a line, or without a key the one that the file starts with.
std::optional<std::int64_t> read_count(const std::filesystem::path& path,
                                       std::string_view key = {}) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    std::string word;
    if (!key.empty() && (!(words >> word) || word != key)) continue;
    words >> word;
    return to_number<std::int64_t>(word);
  }
  return std::nullopt;
}

void limit_by_cgroup(AvailableMemory& available, const std::filesystem::path& folder,
                     const CgroupFiles& files) {
  const auto limit = read_count(folder / files.limit);
  if (!limit) return;
  auto used = read_count(folder / files.usage).value_or(0);
  for (const char* cache : {"active_file", "inactive_file"})
    used -= read_count(folder / "memory.stat", concat(files.prefix, cache)).value_or(0);
  const auto left = *limit - std::min(std::max<std::int64_t>(used, 0), *limit);
  if (left < available.bytes) available = {left, (folder / files.limit).string()};
}

}  // namespace

AvailableMemory available_memory(const std::filesystem::path& root) {
  AvailableMemory available;
  if (const auto kibibytes = read_count(root / "proc/meminfo", "MemAvailable:"))
    available = {*kibibytes * 1024, "MemAvailable"};

  std::ifstream cgroups(root / "proc/self/cgroup");
  for (std::string line; std::getline(cgroups, line);) {
    const auto fields = split_text(line, ':');  // number, controllers, path
    if (fields.size() < 3) continue;
    const bool is_v1 = std::ranges::count(split_text(fields[1], ','), "memory") > 0;
    if (!is_v1 && !fields[1].empty()) continue;
    const auto& files = is_v1 ? kCgroupV1 : kCgroupV2;
    // Every cgroup above limits it too. A container may see its own as the topmost.
    auto folder = root / files.mount;
    limit_by_cgroup(available, folder, files);
    const std::filesystem::path own = line.substr(fields[0].size() + fields[1].size() + 2);
    for (const auto& name : own.relative_path()) limit_by_cgroup(available, folder /= name, files);
  }
  return available;
}

}  // namespace tandem::detail
