#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "file.h"

namespace tandem::detail {

/// Where a tensor lies in a safetensors file.
struct StoredTensor {
  std::shared_ptr<const InputFile> file;
  /// As the format spells it, such as "BF16".
  std::string dtype;
  std::vector<std::int64_t> shape;
  /// Of its first byte, in the file.
  std::int64_t offset = 0;
};

using StoredTensors = std::map<std::string, StoredTensor>;

/// Reads and checks the header of a file, or those of a folder's model.safetensors or of the files
/// that its model.safetensors.index.json lists.
StoredTensors open_safetensors(const std::filesystem::path& path);

}  // namespace tandem::detail
