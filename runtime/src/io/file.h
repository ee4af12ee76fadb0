#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "tandem/error.h"

namespace tandem::detail {

/// A failure to read that says nothing against the file, such as a lack of rights or descriptors.
class CannotRead : public Error {
 public:
  using Error::Error;
};

/// A regular file, open for reading at any offset and from any thread. Errors name the file.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);
  ~InputFile();
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;

  const std::filesystem::path& path() const { return path_; }
  std::int64_t size() const { return size_; }
  /// Reads exactly `bytes`.
  void read(std::int64_t offset, void* to, std::int64_t bytes) const;
  /// The first `most` bytes, or all if there are fewer.
  std::string head(std::int64_t most) const;

 private:
  std::filesystem::path path_;
  int descriptor_;
  std::int64_t size_ = 0;
};

}  // namespace tandem::detail
