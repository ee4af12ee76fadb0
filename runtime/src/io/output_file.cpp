#include "io/output_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <random>
#include <system_error>
#include <utility>
#include <vector>

#include "deadline.h"
#include "io/file.h"
#include "progress.h"
#include "tandem/disk_call.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_to_write(const fs::path& path, int code = errno) {
  throw Error("cannot write '", path.string(), "': ", std::generic_category().message(code));
}

fs::path parent_of(const fs::path& path) { return fs::absolute(path).parent_path(); }

Descriptor open_to_append(const fs::path& path) {
  const DiskCall call("write", path);
  Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!file) fail_to_write(path);
  return file;
}

}  // namespace

OutputFile::OutputFile(fs::path path) : path_(std::move(path)), window_(bytes_per_disk_call()) {
  const DiskCall call("create", path_);
  descriptor_ = Descriptor(open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (!descriptor_) fail_to_write(path_);
}

OutputFile::~OutputFile() {
  if (!descriptor_) return;
  const DiskCall call("close", path_);
  close(descriptor_.release());
}

void OutputFile::append(std::string_view bytes) {
  while (!bytes.empty()) {
    if (unsynced_ == window_) sync_window();
    const DiskCall call("write", path_);
    const auto most = std::min({std::ssize(bytes), bytes_per_disk_call(), window_ - unsynced_});
    const auto count = pwrite(descriptor_.get(), bytes.data(), most, size_);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) fail_to_write(path_, count < 0 ? errno : ENOSPC);
    bytes.remove_prefix(count);
    size_ += count;
    unsynced_ += count;
  }
}

// A sync shows no progress until it returns, and the page cache could take hours of a slow disk's
// work. So each sync gets what the last one's rate would write in an eighth of the timeout.
void OutputFile::sync_window() {
  constexpr double kFastestGrowth = 8;
  constexpr double kLargest = 1 << 30;
  const DiskCall call("sync", path_);
  const auto start = Clock::now();
  if (fdatasync(descriptor_.get()) != 0) fail_to_write(path_);
  const double growth = std::min(kFastestGrowth, job_timeout() / 8 / Seconds(Clock::now() - start));
  const double bytes = std::min(kLargest, growth * static_cast<double>(window_));
  window_ = std::max(bytes_per_disk_call(), static_cast<std::int64_t>(bytes));
  unsynced_ = 0;
}

void OutputFile::finish() {
  const DiskCall call("sync", path_);
  if (fsync(descriptor_.get()) != 0 || close(descriptor_.release()) != 0) fail_to_write(path_);
}

void write_file(const fs::path& path, std::string_view content) {
  OutputFile file(path);
  file.append(content);
  file.finish();
}

void replace_file(const fs::path& path, std::string_view content) {
  const fs::path draft = path.string() + ".draft";
  write_file(draft, content);
  rename_durably(draft, path);
}

void append_file(const fs::path& path, std::string_view content) {
  auto file = open_to_append(path);
  const DiskCall call("write", path);
  while (!content.empty()) {
    const auto count = write(file.get(), content.data(), content.size());
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) fail_to_write(path, count < 0 ? errno : ENOSPC);
    content.remove_prefix(count);
  }
  if (close(file.release()) != 0) fail_to_write(path);
}

void sync_file(const fs::path& path) {
  const auto file = open_to_append(path);
  const DiskCall call("sync", path);
  if (fsync(file.get()) != 0) fail_to_write(path);
}

void publish(const fs::path& path, std::string_view content) {
  const DiskCall call("write", path);
  // Process numbers repeat across hosts and containers.
  const auto draft = path.parent_path() / concat(".draft-", getpid(), '-', std::random_device()());
  const Descriptor file(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (file && file.write(0, content) && std::rename(draft.c_str(), path.c_str()) == 0) return;
  const int code = errno;
  if (file) unlink(draft.c_str());
  fail_to_write(path, code);
}

void check_replaceable(const fs::path& path, std::string_view kind, std::string_view signature) {
  std::error_code ignored;
  // Behind a folder that is yet to be made, ".." leads back to what exists.
  const auto file = fs::exists(path, ignored) ? path : fs::weakly_canonical(path, ignored);
  if (!fs::is_regular_file(file, ignored)) return;
  // An empty file passes, and so does an output that a crash cut short.
  if (signature.starts_with(InputFile(file).head(std::ssize(signature)))) return;
  throw Error("cannot write '", path.string(), "': it is not an earlier ", kind,
              " and would be lost; name another file, or delete that one");
}

void make_folder(const fs::path& path) {
  const DiskCall call("create", path);
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return;
  const auto parent = parent_of(path);
  if (!fs::exists(parent, ignored)) make_folder(parent);
  const int code = mkdir(path.c_str(), 0777) == 0 ? 0 : errno;
  if (!fs::is_directory(path, ignored)) fail_to_write(path, code);  // another rank may have made it
  sync_folder(parent);
}

void sync_folder(const fs::path& path) {
  const DiskCall call("sync", path);
  const Descriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  const int code = folder && fsync(folder.get()) == 0 ? 0 : errno;
  // Some file systems cannot sync a folder, and one that is not ours need not be readable.
  if (code != 0 && code != EINVAL && code != ENOTSUP && code != EACCES) fail_to_write(path, code);
}

// File by file, so that removing a checkpoint of many ranks shows progress.
void remove_tree(const fs::path& path) {
  const DiskCall call("remove", path);
  const bool is_folder = fs::is_directory(fs::symlink_status(path));
  if (is_folder) {
    for (const auto& inner : std::vector<fs::path>(fs::directory_iterator(path), {}))
      remove_tree(inner);
  }
  if (unlinkat(AT_FDCWD, path.c_str(), is_folder ? AT_REMOVEDIR : 0) != 0 && errno != ENOENT)
    throw Error("cannot remove '", path.string(), "': ", std::generic_category().message(errno));
}

void rename_durably(const fs::path& from, const fs::path& to) {
  const DiskCall call("rename", from);
  if (std::rename(from.c_str(), to.c_str()) != 0) fail_to_write(to);
  sync_folder(parent_of(to));
}

}  // namespace tandem::detail
