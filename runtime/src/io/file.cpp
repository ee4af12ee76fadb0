#include "io/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "progress.h"
#include "tandem/disk_call.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

[[noreturn]] void refuse(const std::filesystem::path& path, const std::string& reason) {
  throw Error("cannot read '", path.string(), "': ", reason);
}

[[noreturn]] void refuse(const std::filesystem::path& path, int code) {
  const auto reason = std::generic_category().message(code);
  if (code == ENOENT || code == ENOTDIR || code == EIO) refuse(path, reason);
  throw CannotRead("cannot read '", path.string(), "': ", reason);
}

}  // namespace

InputFile::InputFile(std::filesystem::path path) : path_(std::move(path)) {
  const DiskCall call("open", path_);
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor_ < 0) refuse(path_, errno);
  struct stat status = {};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    refuse(path_, "it is not a regular file");
  }
  size_ = status.st_size;
}

InputFile::~InputFile() { close(descriptor_); }

void InputFile::read(std::int64_t offset, void* to, std::int64_t bytes) const {
  for (std::int64_t done = 0; done < bytes;) {
    const DiskCall call("read", path_);
    const auto count = pread(descriptor_, static_cast<char*>(to) + done,
                             std::min(bytes - done, bytes_per_disk_call()), offset + done);
    if (count == 0) refuse(path_, concat("it is cut off at byte ", offset + done));
    if (count < 0 && errno != EINTR) refuse(path_, errno);
    done += std::max<std::int64_t>(count, 0);
  }
}

std::string InputFile::head(std::int64_t most) const {
  const auto count = std::min(most, size_);
  std::string bytes(count, '\0');
  read(0, bytes.data(), count);
  return bytes;
}

}  // namespace tandem::detail
