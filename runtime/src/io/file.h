#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "io/descriptor.h"
#include "tandem/error.h"

namespace tandem::detail {

/// A failure to read that does not mean the file is damaged: no permission, or no free descriptor.
class CannotRead : public Error {
 public:
  using Error::Error;
};

/// A regular file, open for reading at any offset and from any thread. Errors name the file.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  std::int64_t size() const { return size_; }
  /// Reads exactly `bytes`.
  void read(std::int64_t offset, void* to, std::int64_t bytes) const;
  /// The first `most` bytes, or all if there are fewer.
  std::string head(std::int64_t most) const;

 private:
  std::filesystem::path path_;
  Descriptor descriptor_;
  std::int64_t size_ = 0;
};

/// All of a regular file. One of more than `most_mib` MiB is refused before any of it is read.
std::string read_file(const std::filesystem::path& path, std::int64_t most_mib);

/// The same without a byte-order mark. Refuses UTF-16 and binary data.
std::string read_text(const std::filesystem::path& path, std::int64_t most_mib);

}  // namespace tandem::detail
