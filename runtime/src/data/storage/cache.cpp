#include "data/storage/cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <ctime>
#include <fstream>
#include <thread>
#include <utility>
#include <vector>

#include "data/source_error.h"
#include "data/storage/gzip.h"
#include "io/checksum.h"
#include "io/environment.h"

namespace tandem::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kExtentSuffix = ".extent";
constexpr std::string_view kDraftSuffix = ".extent-draft";

// Extents are not synced to the disk, so those from before a crash of the host are not used.
std::string extent_name(const Extent& extent) {
  static const auto kBoot = [] {
    std::string id;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
    return hash_bytes(id);
  }();
  return std::to_string(combine(kBoot, extent.blob->identity())) + '-' +
         std::to_string(extent.begin) + (extent.gzipped ? "z" : "-") + std::to_string(extent.end);
}

// The kernel's own timestamps are too coarse to tell which extent was used last.
void mark_used(const Descriptor& file) {
  std::array<timespec, 2> times = {};
  clock_gettime(CLOCK_REALTIME, times.data());
  times[1] = times[0];
  futimens(file.get(), times.data());
}

}  // namespace

Cache::Cache(const StorageOptions& options)
    : folder_(options.cache_folder), capacity_(options.cache_bytes) {
  if (folder_.empty()) folder_ = environment_variable("TANDEM_DATA_CACHE");
  if (folder_.empty()) {
    folder_ = temporary_folder() / concat("tandem-data-", geteuid());
    struct stat status = {};
    if (mkdir(folder_.c_str(), 0700) != 0 && errno != EEXIST) fail(last_error());
    if (lstat(folder_.c_str(), &status) != 0 || status.st_uid != geteuid())
      fail("it belongs to another user");
  }
  folder_ = fs::absolute(folder_);
  extents_ = folder_ / "extents" / "";
  for (const char* part : {"extents", "indexes"}) {
    std::error_code error;
    fs::create_directories(folder_ / part, error);
    if (error) fail(error.message());
  }
}

void Cache::fail(const std::string& reason) const {
  throw SourceError("cannot use the cache '", folder_.string(), "': ", reason,
                    "; set TANDEM_DATA_CACHE, or cache_folder and cache_bytes");
}

fs::path Cache::index_path(const Blob& shard) const {
  return folder_ / "indexes" / concat(shard.identity(), ".index");
}

// A lock is one byte of the ledger, most often far beyond its end. It belongs to the descriptor, so
// it keeps out threads as well as processes.
Descriptor Cache::try_lock(const std::string& name, bool wait) const {
  Descriptor ledger(::open((extents_ + "ledger").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  if (!ledger) fail(last_error());
  struct flock range = {.l_type = F_WRLCK,
                        .l_whence = SEEK_SET,
                        .l_start = static_cast<off_t>(mix(hash_bytes(name)) >> 2),
                        .l_len = 1};
  // Polled, since the holder may be another job that has been suspended.
  constexpr std::chrono::minutes kLongestWait(10);
  const auto start = std::chrono::steady_clock::now();
  while (fcntl(ledger.get(), F_OFD_SETLK, &range) != 0) {
    if (errno != EAGAIN && errno != EACCES && errno != EINTR)
      fail("it cannot be locked: " + last_error());
    if (!wait && errno != EINTR) return Descriptor();
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > kLongestWait || loader_is_stopping())
      fail("another process, perhaps a suspended one, keeps it locked");
    std::this_thread::sleep_for(std::clamp<std::chrono::nanoseconds>(
        waited / 16, std::chrono::microseconds(20), std::chrono::milliseconds(50)));
  }
  return ledger;
}

Descriptor Cache::lock(const std::string& name) const { return try_lock(name, true); }

Descriptor Cache::find(const std::string& name) const {
  Descriptor file(::open((extents_ + name).append(kExtentSuffix).c_str(), O_RDONLY | O_CLOEXEC));
  if (!file && errno != ENOENT) fail(last_error());
  if (file) mark_used(file);
  return file;
}

bool Cache::touch(const Extent& extent) const {
  return static_cast<bool>(find(extent_name(extent)));
}

std::shared_ptr<const Blob> Cache::open(const Extent& extent) const {
  const auto name = extent_name(extent);
  auto file = find(name);
  if (!file) {
    const auto held = lock(name);
    file = find(name);
    if (!file) file = store(name, extent, *extent.blob, extent.begin);
  }
  const auto size = lseek(file.get(), 0, SEEK_END);
  if (!extent.gzipped && size != extent.end - extent.begin)
    fail(concat("the file ", name, kExtentSuffix, " was changed; remove it"));
  return part_of(std::make_shared<Descriptor>(std::move(file)), 0, size, extent.blob->name());
}

void Cache::prefetch(const Extent& extent) const {
  const auto name = extent_name(extent);
  const auto held = try_lock(name, false);
  if (held && !find(name)) store(name, extent, *extent.blob, extent.begin);
}

void Cache::keep(const Extent& extent, std::string_view bytes) const {
  const auto name = extent_name(extent);
  const auto held = try_lock(name, false);
  if (held && !find(name)) store(name, extent, MemoryBlob(extent.blob->name(), bytes), 0);
}

Descriptor Cache::store(const std::string& name, const Extent& extent, const Blob& source,
                        std::int64_t offset) const {
  const auto draft = (extents_ + name).append(kDraftSuffix);
  Descriptor file(::open(draft.c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  if (!file) fail(last_error());
  std::int64_t size = 0;
  std::int64_t room = 0;
  const auto need = [&](std::int64_t bytes, std::int64_t spare) {
    if (bytes <= room) return;
    if (bytes > room_for_extents()) {
      fail(concat("'", source.name(), "' must be kept in one piece, which does not fit into its ",
                  capacity_, " bytes"));
    }
    const auto more = std::min(room_for_extents(), bytes + spare);
    grow(file, std::exchange(room, more), more);
  };
  const auto append = [&](std::string_view part) {
    need(size + std::ssize(part), size / 8);
    if (!file.write(size, part)) fail(last_error());
    size += std::ssize(part);
  };
  try {
    need(extent.end - extent.begin, 0);
    if (extent.gzipped) {
      inflate_gzip(source, 2 * capacity_ + (1 << 20), append);
    } else {
      source.stream(offset, extent.end - extent.begin, append);
    }
    if (size != room && ftruncate(file.get(), size) != 0) fail(last_error());
    mark_used(file);
    const auto ledger = lock("ledger");  // a scan could miss both names
    if (rename(draft.c_str(), (extents_ + name).append(kExtentSuffix).c_str()) != 0)
      fail(last_error());
  } catch (...) {
    unlink(draft.c_str());
    throw;
  }
  return file;
}

// The ledger holds a bound on the extents' total, which saves a scan for most of them. A draft gets
// its full size at once, so that scans count it.
void Cache::grow(const Descriptor& file, std::int64_t from, std::int64_t to) const {
  const auto ledger = lock("ledger");
  std::int64_t used = 0;
  // The ledger is not synced either, so what an earlier run left in it may be too low.
  if (!has_counted_ || pread(ledger.get(), &used, sizeof used, 0) != sizeof used || used < 0)
    used = shrink_to(room_for_extents());
  has_counted_ = true;
  const auto most = room_for_extents() - (to - from);
  if (used > most) used = shrink_to(most - (capacity_ / 16));
  used += to - from;
  if (pwrite(ledger.get(), &used, sizeof used, 0) < 0 || ftruncate(file.get(), to) != 0)
    fail(last_error());
}

std::int64_t Cache::shrink_to(std::int64_t goal) const {
  struct Entry {
    std::pair<std::int64_t, std::int64_t> used_at;
    std::int64_t size;
    fs::path path;
  };
  std::vector<Entry> kept;
  std::int64_t used = 0;
  std::error_code error;
  for (const auto& item : fs::directory_iterator(extents_, error)) {
    const auto& path = item.path();
    const bool is_draft = path.extension() == kDraftSuffix;
    if (!is_draft && path.extension() != kExtentSuffix) continue;
    if (is_draft) {
      if (const auto abandoned = try_lock(path.stem(), false)) unlink(path.c_str());
    }
    struct stat status = {};
    if (stat(path.c_str(), &status) != 0) continue;
    used += status.st_size;
    if (!is_draft)
      kept.push_back({{status.st_mtim.tv_sec, status.st_mtim.tv_nsec}, status.st_size, path});
  }
  if (error) fail(error.message());
  std::ranges::sort(kept, {}, &Entry::used_at);
  for (auto entry = kept.begin(); entry != kept.end() && used > goal; ++entry) {
    if (unlink(entry->path.c_str()) == 0) used -= entry->size;
  }
  return used;
}

}  // namespace tandem::detail
