#include "data/storage/local.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <utility>

#include "data/source_error.h"
#include "io/bytes.h"
#include "io/checksum.h"
#include "io/file.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_to_read(const std::string& name, const std::string& reason) {
  throw Error("cannot read '", name, "': ", reason);
}

struct stat status_of(const fs::path& path) {
  struct stat status = {};
  if (stat(path.c_str(), &status) != 0) fail_to_read(path, last_error());
  if (!S_ISREG(status.st_mode)) fail_to_read(path, "it is not a regular file");
  return status;
}

std::uint64_t identity_of(const fs::path& path, const struct stat& status) {
  return hash_bytes(concat(fs::absolute(path).string(), ' ', status.st_ino, ' ', status.st_size,
                           ' ', status.st_ctim.tv_sec, ' ', status.st_ctim.tv_nsec));
}

class LocalFile : public Blob {
 public:
  LocalFile(const fs::path& path, const struct stat& status)
      : Blob(path, status.st_size, identity_of(path, status)),
        path_(fs::absolute(path)),
        modified_(status.st_mtim) {}

  std::string version() const override {
    return std::to_string(modified_.tv_sec) + ' ' + std::to_string(modified_.tv_nsec);
  }

  void read(std::int64_t offset, void* to, std::int64_t bytes) const override {
    const InputFile file(path_);
    file.read(offset, to, bytes);
    if (file.size() != size())
      fail_to_read(name(), concat("it has changed from ", size(), " to ", file.size(), " bytes"));
  }

 protected:
  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
  timespec modified_;
};

// Linux allows a process 65,530 mappings by default, and malloc needs some of them.
constexpr int kMostMappings = 30'000;
std::atomic<int> live_mappings = 0;

class MappedFile final : public LocalFile {
 public:
  MappedFile(const fs::path& path, const struct stat& status)
      : LocalFile(path, status), inode_(status.st_ino) {
    const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (!file) fail_to_read(name(), last_error());
    if (live_mappings >= kMostMappings) return;
    void* const start = mmap(nullptr, size(), PROT_READ, MAP_SHARED, file.get(), 0);
    if (start == MAP_FAILED) return;
    ++live_mappings;
    data_ = static_cast<char*>(start);
    madvise(data_, size(), MADV_RANDOM);
  }
  ~MappedFile() override {
    if (data_ == nullptr) return;
    munmap(data_, size());
    --live_mappings;
  }

  void read(std::int64_t offset, void* to, std::int64_t bytes) const override {
    if (data_ == nullptr || bytes == 0) {
      LocalFile::read(offset, to, bytes);
      return;
    }
    if (bytes > size() - offset) fail_to_read(name(), concat("it is cut off at byte ", size()));
    load(offset, offset + bytes);
    std::memcpy(to, data_ + offset, bytes);
  }

 private:
  // Touching a page that the file has lost, or that the disk cannot give, would end the process
  // with SIGBUS and no word on why. Asking for the pages first gives an error instead.
  void load(std::int64_t begin, std::int64_t end) const {
    constexpr int kPopulateRead = 22;  // since Linux 5.14
    static const std::int64_t kPage = sysconf(_SC_PAGESIZE);
    const auto first = begin / kPage * kPage;
    const auto last = (end + kPage - 1) / kPage * kPage;
    if (last - first > 2 * kPage) madvise(data_ + first, last - first, MADV_WILLNEED);
    const bool loaded = madvise(data_ + first, last - first, kPopulateRead) == 0;
    const bool failed = !loaded && errno != EINVAL;
    // A file that now ends within the last page leaves zeros at that page's end.
    if (loaded && end <= last - 8 && little_endian({data_ + last - 8, 8}) != 0) return;
    struct stat status = {};
    if (stat(path().c_str(), &status) == 0 && status.st_ino == inode_ && status.st_size < end)
      fail_to_read(name(), concat("it is cut off at byte ", status.st_size));
    if (failed) fail_to_read(name(), concat("the system cannot load byte ", begin));
  }

  ino_t inode_;
  char* data_ = nullptr;
};

class FilePart final : public Blob {
 public:
  FilePart(std::shared_ptr<const Descriptor> file, std::int64_t start, std::int64_t size,
           std::string name)
      : Blob(std::move(name), size), file_(std::move(file)), start_(start) {}

  void read(std::int64_t offset, void* to, std::int64_t bytes) const override {
    if (bytes > size() - offset) fail_to_read(name(), concat("it is cut off at byte ", size()));
    for (std::int64_t done = 0; done < bytes;) {
      const auto count =
          pread(file_->get(), static_cast<char*>(to) + done, bytes - done, start_ + offset + done);
      if (count == 0) throw SourceError("the local copy of '", name(), "' is cut off");
      if (count < 0 && errno != EINTR)
        throw SourceError("cannot read the local copy of '", name(), "': ", last_error());
      done += std::max<std::int64_t>(count, 0);
    }
  }

 private:
  std::shared_ptr<const Descriptor> file_;
  std::int64_t start_;
};

}  // namespace

std::shared_ptr<const Blob> open_local(const fs::path& path) {
  return std::make_shared<LocalFile>(path, status_of(path));
}

std::shared_ptr<const Blob> map_local(const fs::path& path) {
  return std::make_shared<MappedFile>(path, status_of(path));
}

std::shared_ptr<const Blob> part_of(std::shared_ptr<const Descriptor> file, std::int64_t start,
                                    std::int64_t size, std::string name) {
  return std::make_shared<FilePart>(std::move(file), start, size, std::move(name));
}

}  // namespace tandem::detail
