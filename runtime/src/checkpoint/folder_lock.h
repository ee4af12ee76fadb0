#pragma once

#include <filesystem>
#include <string>

#include "io/descriptor.h"

namespace tandem::detail {

/// Keeps other jobs out of a folder. The system releases it when this process ends, even if killed.
class FolderLock {
 public:
  static constexpr const char* kName = "lock";

  /// Throws, naming the holder, if there is one.
  explicit FolderLock(const std::filesystem::path& folder);

  /// New for each lock, and fit for a file name.
  const std::string& token() const { return token_; }
  /// Throws unless this process sees the lock with `token` in `folder`, and so the same folder.
  static void check_shared(const std::filesystem::path& folder, const std::string& token);
  /// Whether any job, live or not, has locked `folder`.
  static bool was_taken(const std::filesystem::path& folder);

 private:
  void acquire(const std::filesystem::path& folder) const;

  Descriptor descriptor_;
  std::string token_;
};

}  // namespace tandem::detail
