#include "cpu/window.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <functional>
#include <random>
#include <string>
#include <utility>

#include "tandem/error.h"

namespace tandem::detail {
namespace {

std::atomic<std::int64_t> live_window_bytes = 0;

std::string memfd_name(std::uint64_t key) { return concat("tandem-", key, "-buffer"); }

std::uint64_t random_key() {
  std::random_device source;
  return std::uniform_int_distribution<std::uint64_t>()(source);
}

// Takes the pages at once, so that a shortage is an error here and not a signal later.
int make_file(std::uint64_t key, std::size_t bytes) {
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) != 0 || bytes > limit.rlim_cur) return -1;
  const int file = memfd_create(memfd_name(key).c_str(), MFD_CLOEXEC);
  if (file < 0 || fallocate(file, 0, 0, static_cast<off_t>(bytes)) == 0) return file;
  close(file);
  return -1;
}

std::shared_ptr<std::byte> map_file(int file, std::size_t bytes, int protection) {
  const int kind = file >= 0 ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS;
  void* data = mmap(nullptr, bytes, protection, kind, file, 0);
  if (data == MAP_FAILED) return nullptr;
  return {static_cast<std::byte*>(data), [bytes](std::byte* all) { munmap(all, bytes); }};
}

std::shared_ptr<std::byte> map_foreign(const Window::Address& address) {
  const auto path = concat("/proc/", address.process, "/fd/", address.file);
  // In another container the number may belong to an unrelated process. Never open its files.
  std::error_code ignored;
  const auto target = std::filesystem::read_symlink(path, ignored).string();
  if (!target.starts_with("/memfd:" + memfd_name(address.key))) return nullptr;
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return nullptr;
  auto mapping = map_file(file, address.bytes, PROT_READ);
  close(file);
  return mapping;
}

}  // namespace

Window::Window(std::size_t bytes) : address_{getpid(), -1, random_key(), bytes} {
  const int file = make_file(address_.key, bytes);
  address_.file = file;
  own_ = map_file(file, bytes, PROT_READ | PROT_WRITE);
  if (!own_) {
    close_file();
    throw Error("[World] there is no memory for a buffer of ", bytes, " bytes");
  }
  live_window_bytes += static_cast<std::int64_t>(bytes);
}

Window::~Window() {
  close_file();
  live_window_bytes -= static_cast<std::int64_t>(address_.bytes);
}

std::int64_t Window::live_bytes() { return live_window_bytes; }

bool Window::holds(const void* place) const {
  const std::less<const void*> before;
  return !before(place, data()) && before(place, data() + address_.bytes);
}

bool Window::map(std::span<const Address> members, int own) {
  for (const auto& member : members) {
    if (member.bytes != address_.bytes) return false;
    members_.push_back(std::ssize(members_) == own ? own_ : map_foreign(member));
    if (!members_.back()) return false;
  }
  return true;
}

void Window::finish_mapping(bool all_mapped) {
  if (!all_mapped) members_.clear();
  close_file();
  is_mapping_done_ = true;
}

void Window::close_file() {
  if (address_.file >= 0) close(static_cast<int>(std::exchange(address_.file, -1)));
}

}  // namespace tandem::detail
