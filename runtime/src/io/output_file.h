#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "io/descriptor.h"

// Writing that survives a crash. Errors name the file, and every call is under the timeout.
namespace tandem::detail {

/// A new file, written from start to end.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  void append(std::string_view bytes);
  std::int64_t size() const { return size_; }
  /// Returns once the content is on the disk. Some file systems report a full disk only here.
  void finish();

 private:
  void sync_window();

  std::filesystem::path path_;
  Descriptor descriptor_;
  std::int64_t size_ = 0;
  std::int64_t window_;  // the most bytes that may be left to one sync
  std::int64_t unsynced_ = 0;
};

/// Returns once the content is on the disk.
void write_file(const std::filesystem::path& path, std::string_view content);

/// The same through PATH.draft, so that a crash leaves the old content or the new. One writer only.
void replace_file(const std::filesystem::path& path, std::string_view content);

/// Adds to the end of a file, which is made if need be. Does not wait for the disk.
void append_file(const std::filesystem::path& path, std::string_view content);

/// Returns once all that was appended is on the disk. Makes the file if need be.
void sync_file(const std::filesystem::path& path);

/// For caches: any number of processes may write `path` at once, and readers see one whole version.
/// Does not wait for the disk, so readers must check what they find after a crash.
void publish(const std::filesystem::path& path, std::string_view content);

/// Throws if `path` is a file with other content than an earlier output of this `kind`, such as
/// "trace", all of which start with `signature`. So no input is lost, whatever it is called.
void check_replaceable(const std::filesystem::path& path, std::string_view kind,
                       std::string_view signature);

/// Makes a folder, and its parents, with their names on the disk.
void make_folder(const std::filesystem::path& path);

/// Returns once the names in a folder are on the disk.
void sync_folder(const std::filesystem::path& path);

/// Removes a file, or a folder with all that is in it. It need not exist.
void remove_tree(const std::filesystem::path& path);

/// Atomic, and on the disk when it returns.
void rename_durably(const std::filesystem::path& from, const std::filesystem::path& to);

}  // namespace tandem::detail
