#pragma once

#include <filesystem>
#include <system_error>

// Recognising the folders that trainers write.
namespace tandem::detail {

inline bool holds_export(const std::filesystem::path& folder) {
  std::error_code absent;
  return std::filesystem::exists(folder / "model.safetensors", absent) ||
         std::filesystem::exists(folder / "model.safetensors.index.json", absent) ||
         std::filesystem::exists(folder / "adapter_model.safetensors", absent);
}

/// Whether it is a trainer's --out or an export. Inside a folder of data, it is not part of that.
inline bool is_output_folder(const std::filesystem::path& folder) {
  std::error_code absent;
  return std::filesystem::exists(folder / "checkpoints" / "lock", absent) || holds_export(folder);
}

}  // namespace tandem::detail
