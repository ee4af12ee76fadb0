#pragma once

#include <filesystem>
#include <vector>

#include "tandem/token_options.h"

namespace tandem::detail {

/// The chat_00000.safetensors and so on that a path stands for.
struct ChatFiles {
  std::vector<std::filesystem::path> paths;
  /// Whether folders were left out as validation data.
  bool has_validation = false;
};

/// Whether `path` is a shard, or has some in it or in one of its folders.
bool has_chat_files(const std::filesystem::path& path);
ChatFiles find_chat_files(const std::filesystem::path& path, const TokenOptions& options);

}  // namespace tandem::detail
