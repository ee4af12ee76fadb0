#pragma once

#include <filesystem>

namespace tandem {

/// Puts one call of the file system under the World's timeout, for as long as it exists: the job
/// ends if the call does not return, even when no other rank waits for it. Local and thread-safe.
class DiskCall {
 public:
  /// `action` is a verb such as "write", for the message. Both arguments must outlive the object.
  DiskCall(const char* action, const std::filesystem::path& path);
  DiskCall(const char* action, std::filesystem::path&& path) = delete;
  ~DiskCall();
  DiskCall(const DiskCall&) = delete;
  DiskCall& operator=(const DiskCall&) = delete;
};

}  // namespace tandem
