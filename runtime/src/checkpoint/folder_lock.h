#pragma once

#include <filesystem>
#include <string>

namespace tandem::detail {

/// Keeps other jobs out of a folder. The system lifts it when this process ends, however it does.
class FolderLock {
 public:
  static constexpr const char* kName = "lock";

  /// Throws, naming the holder, if there is one.
  explicit FolderLock(const std::filesystem::path& folder);
  ~FolderLock();
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;

  /// New for each lock, and fit for a file name.
  const std::string& token() const { return token_; }
  /// Throws unless `folder` is, from here too, the one whose lock has `token`.
  static void check_shared(const std::filesystem::path& folder, const std::string& token);
  /// Whether any job, live or not, has locked `folder`.
  static bool was_taken(const std::filesystem::path& folder);

 private:
  void acquire(const std::filesystem::path& folder) const;

  int descriptor_;
  std::string token_;
};

}  // namespace tandem::detail
