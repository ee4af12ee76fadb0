#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

namespace tandem::detail {

/// One long array of tokens, stored in a text file, a folder of them, or a raw 16-bit file.
class TokenFiles {
 public:
  explicit TokenFiles(const std::filesystem::path& path);

  std::int64_t size() const { return size_; }
  bool is_text() const { return width_ == 1; }
  /// Throws, with the file and offset, on a token that is not below `vocab_size`. Thread-safe.
  void read(std::int64_t start, std::span<std::int64_t> tokens, std::int64_t vocab_size) const;

 private:
  struct File {
    std::filesystem::path path;
    std::int64_t start;
    std::int64_t count;
  };

  void add_folder(const std::filesystem::path& folder);
  void add(const std::filesystem::path& path, std::int64_t bytes);

  std::vector<File> files_;
  std::int64_t size_ = 0;
  int width_ = 1;
};

}  // namespace tandem::detail
