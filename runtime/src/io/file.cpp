#include "io/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "io/text.h"
#include "progress.h"
#include "tandem/disk_call.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

[[noreturn]] void fail_to_read(const std::filesystem::path& path, const std::string& reason) {
  throw Error("cannot read '", path.string(), "': ", reason);
}

[[noreturn]] void fail_to_read(const std::filesystem::path& path, int code) {
  const auto reason = std::generic_category().message(code);
  if (code == ENOENT || code == ENOTDIR || code == EIO) fail_to_read(path, reason);
  throw CannotRead("cannot read '", path.string(), "': ", reason);
}

}  // namespace

InputFile::InputFile(std::filesystem::path path) : path_(std::move(path)) {
  const DiskCall call("open", path_);
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  descriptor_ = Descriptor(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!descriptor_) fail_to_read(path_, errno);
  struct stat status = {};
  if (fstat(descriptor_.get(), &status) != 0 || !S_ISREG(status.st_mode))
    fail_to_read(path_, "it is not a regular file");
  size_ = status.st_size;
}

void InputFile::read(std::int64_t offset, void* to, std::int64_t bytes) const {
  for (std::int64_t done = 0; done < bytes;) {
    const DiskCall call("read", path_);
    const auto count = pread(descriptor_.get(), static_cast<char*>(to) + done,
                             std::min(bytes - done, bytes_per_disk_call()), offset + done);
    if (count == 0) fail_to_read(path_, concat("it is cut off at byte ", offset + done));
    if (count < 0 && errno != EINTR) fail_to_read(path_, errno);
    done += std::max<std::int64_t>(count, 0);
  }
}

std::string InputFile::head(std::int64_t most) const {
  const auto count = std::min(most, size_);
  std::string bytes(count, '\0');
  read(0, bytes.data(), count);
  return bytes;
}

std::string read_file(const std::filesystem::path& path, std::int64_t most_mib) {
  const InputFile file(path);
  if (file.size() > most_mib << 20)
    fail_to_read(path, concat("it is over ", most_mib, " MiB long"));
  return file.head(file.size());
}

std::string read_text(const std::filesystem::path& path, std::int64_t most_mib) {
  const auto bytes = read_file(path, most_mib);
  try {
    return std::string(utf8_text(bytes));
  } catch (const Error& error) {
    fail_to_read(path, error.what());
  }
}

}  // namespace tandem::detail
