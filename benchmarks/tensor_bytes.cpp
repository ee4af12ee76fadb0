// Preloaded into any program on libtorch, C++ or Python, it finds the most bytes that CPU tensors
// held at once, and keeps that in the file that TANDEM_TENSOR_BYTES names, with the process's
// number appended. libtorch takes them from posix_memalign, aligned to 64.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <mutex>
#include <string>
#include <unordered_map>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): glibc's own names
extern "C" void* __libc_memalign(std::size_t alignment, std::size_t bytes);
extern "C" void __libc_free(void* data);
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace {

constexpr std::size_t kTensorAlignment = 64;

struct Tally {
  std::mutex mutex;
  std::unordered_map<void*, std::int64_t> sizes;
  std::int64_t live = 0;
  std::int64_t* peak = nullptr;
};

// Never destroyed, since memory is freed to the very end.
Tally* tally = nullptr;
// The map allocates and frees too, which must not be counted.
thread_local bool is_counting [[gnu::tls_model("initial-exec")]] = false;

[[gnu::constructor]] void start() {
  const char* path = std::getenv("TANDEM_TENSOR_BYTES");
  if (path == nullptr) return;
  const int file = open((path + std::to_string(getpid())).c_str(), O_RDWR | O_CREAT, 0600);
  if (file < 0 || ftruncate(file, sizeof(std::int64_t)) != 0) std::abort();
  void* shared = mmap(nullptr, sizeof(std::int64_t), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (shared == MAP_FAILED) std::abort();
  close(file);
  tally = new Tally{.peak = static_cast<std::int64_t*>(shared)};
}

// 0 bytes stand for a release.
void count(void* data, std::size_t bytes) {
  if (tally == nullptr || is_counting) return;
  const std::scoped_lock lock(tally->mutex);
  is_counting = true;
  if (bytes > 0) {
    tally->live += tally->sizes[data] = static_cast<std::int64_t>(bytes);
    *tally->peak = std::max(*tally->peak, tally->live);
  } else if (const auto size = tally->sizes.extract(data)) {
    tally->live -= size.mapped();
  }
  is_counting = false;
}

}  // namespace

extern "C" int posix_memalign(void** data, std::size_t alignment, std::size_t bytes) noexcept {
  *data = __libc_memalign(alignment, bytes);
  if (*data == nullptr) return ENOMEM;
  if (alignment == kTensorAlignment && bytes > 0) count(*data, bytes);
  return 0;
}

extern "C" void free(void* data) noexcept {
  if (reinterpret_cast<std::uintptr_t>(data) % kTensorAlignment == 0) count(data, 0);
  __libc_free(data);
}
