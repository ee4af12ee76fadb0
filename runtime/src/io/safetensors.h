#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "io/file.h"

namespace tandem::detail {

struct TensorSpec {
  std::string name;
  /// As the format spells it, such as "BF16".
  std::string dtype;
  std::vector<std::int64_t> shape;

  /// Bytes in an element. These throw on an unknown dtype and on overflow.
  int width() const;
  std::int64_t bytes() const;
  std::int64_t count() const { return bytes() / width(); }
};

/// Where a tensor lies in a safetensors file.
struct StoredTensor : TensorSpec {
  std::shared_ptr<const InputFile> file;
  /// Of its first byte, in the file.
  std::int64_t offset = 0;

  /// Reads `elements` of the flattened tensor, from `begin` on.
  void read(std::int64_t begin, std::int64_t elements, void* to) const;
};

using StoredTensors = std::map<std::string, StoredTensor>;

inline constexpr const char* kSingleFile = "model.safetensors";
inline constexpr const char* kIndexFile = "model.safetensors.index.json";

/// Reads and checks the header of a file, or those of a folder's model.safetensors or of the files
/// that its model.safetensors.index.json lists.
StoredTensors open_safetensors(const std::filesystem::path& path);

/// The bytes that precede the data of `tensors`, which follows in this order with no gaps. With
/// wider dtypes first, all of it is aligned.
std::string safetensors_header(std::span<const TensorSpec> tensors);

/// Whether a file starts with such a header.
bool has_our_header(const std::filesystem::path& path);

}  // namespace tandem::detail
