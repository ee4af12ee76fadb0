// Intercepts the C library's calls, in a test program or through LD_PRELOAD.
//
// TANDEM_DISK_FAULT="RANK CALL N ACTION" injects a fault into the Nth such call, or "any", under a
// folder named checkpoints. N may be a range such as 2-7. The actions are kill, stop, signal
// (SIGUSR1), full, and a number of seconds to sleep. "any" leaves out pread, and fsync includes
// fdatasync.
//
// With TANDEM_DISK_RATE, a sync takes as long as the bytes since the last need at that rate per
// second.
#include "support/disk_faults.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <sstream>
#include <thread>
#include <utility>

namespace tandem::test {
namespace {

std::mutex mutex;
DiskHook::Function* current = nullptr;
std::atomic<std::size_t> unsynced = 0;

int inject_configured_fault(const std::string& call, const std::string& path) {
  static std::atomic<int> calls = 0;
  const char* fault = std::getenv("TANDEM_DISK_FAULT");
  const char* own_rank = std::getenv("OMPI_COMM_WORLD_RANK");
  if (fault == nullptr || own_rank == nullptr || path.find("/checkpoints") == std::string::npos)
    return 0;
  std::string rank;
  std::string wanted;
  std::string range;
  std::string action;
  std::istringstream(fault) >> rank >> wanted >> range >> action;
  if (rank != own_rank || (wanted != call && (wanted != "any" || call == "pread"))) return 0;
  const int number = ++calls;
  if (number < std::stoi(range) || number > std::stoi(range.substr(range.find('-') + 1))) return 0;
  if (action == "full") return ENOSPC;
  if (action == "kill" || action == "stop")
    return kill(getpid(), action == "kill" ? SIGKILL : SIGSTOP);
  if (action == "signal") return kill(getpid(), SIGUSR1);
  std::this_thread::sleep_for(std::chrono::duration<double>(std::stod(action)));
  return 0;
}

bool fails(const char* call, const std::string& path) {
  DiskHook::Function hook = inject_configured_fault;
  {
    const std::scoped_lock lock(mutex);
    if (current != nullptr) hook = *current;
  }
  const int code = hook(call, path);
  if (code != 0) errno = code;
  return code != 0;
}

std::string path_of(int descriptor) {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor), ignored);
}

int sync_as(int system_call, int descriptor) {
  if (fails("fsync", path_of(descriptor))) return -1;
  if (const char* rate = std::getenv("TANDEM_DISK_RATE")) {
    const auto bytes = static_cast<double>(unsynced.exchange(0));
    std::this_thread::sleep_for(std::chrono::duration<double>(bytes / std::stod(rate)));
  }
  return static_cast<int>(syscall(system_call, descriptor));
}

}  // namespace

DiskHook::DiskHook(Function hook) {
  const std::scoped_lock lock(mutex);
  current = new Function(std::move(hook));
}

DiskHook::~DiskHook() {
  const std::scoped_lock lock(mutex);
  delete std::exchange(current, nullptr);
}

// NOLINTBEGIN(readability-redundant-declaration)
extern "C" {

ssize_t pread(int descriptor, void* data, size_t bytes, off_t offset) {
  if (std::getenv("TANDEM_DISK_FAULT") != nullptr)
    inject_configured_fault("pread", path_of(descriptor));
  return syscall(SYS_pread64, descriptor, data, bytes, offset);
}

ssize_t pwrite(int descriptor, const void* data, size_t bytes, off_t offset) {
  unsynced += bytes;
  return fails("pwrite", path_of(descriptor))
             ? -1
             : syscall(SYS_pwrite64, descriptor, data, bytes, offset);
}

int fsync(int descriptor) { return sync_as(SYS_fsync, descriptor); }

int fdatasync(int descriptor) { return sync_as(SYS_fdatasync, descriptor); }

int rename(const char* from, const char* to) noexcept {
  return fails("rename", to) ? -1 : renameat(AT_FDCWD, from, AT_FDCWD, to);
}

int unlinkat(int folder, const char* name, int flags) noexcept {
  return fails("unlinkat", path_of(folder) + "/" + name)
             ? -1
             : static_cast<int>(syscall(SYS_unlinkat, folder, name, flags));
}
}
// NOLINTEND(readability-redundant-declaration)

}  // namespace tandem::test
