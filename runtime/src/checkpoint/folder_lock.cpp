#include "checkpoint/folder_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <functional>
#include <random>
#include <system_error>
#include <thread>

#include "host_name.h"
#include "io/file.h"
#include "tandem/error.h"
#include "tandem/log.h"

namespace tandem::detail {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

fs::path lock_file(const fs::path& folder) { return folder / FolderLock::kName; }

// The lock file's first line; empty if it cannot be read, as when it does not exist yet.
std::string holder_of(const fs::path& folder) try {
  const auto start = InputFile(lock_file(folder)).head(512);
  return start.substr(0, start.find('\n'));
} catch (const Error&) {
  return "";
}

std::string this_process() { return concat("process ", getpid(), " on ", host_name()); }

bool succeeds_within(std::chrono::seconds patience, const std::function<bool()>& succeeds) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  for (; !succeeds(); std::this_thread::sleep_for(50ms)) {
    if (std::chrono::steady_clock::now() > deadline) return false;
  }
  return true;
}

[[noreturn]] void throw_cannot_write(const fs::path& folder) {
  throw Error("cannot write '", lock_file(folder).string(), "': ", last_error());
}

}  // namespace

FolderLock::FolderLock(const fs::path& folder)
    : descriptor_(open(lock_file(folder).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
  if (!descriptor_) throw_cannot_write(folder);
  acquire(folder);
  std::random_device random;
  token_ = concat(std::hex, random(), random());
  const auto line = concat(this_process(), ", job ", token_, "\n");
  if (write(descriptor_.get(), line.data(), line.size()) != std::ssize(line) ||
      fsync(descriptor_.get()) != 0)
    throw_cannot_write(folder);
}

void FolderLock::acquire(const fs::path& folder) const {
  int code = 0;
  // The ranks of a job that was just killed take a moment to exit.
  const bool answered = succeeds_within(3s, [&] {
    code = flock(descriptor_.get(), LOCK_EX | LOCK_NB) == 0 ? 0 : errno;
    return code != EWOULDBLOCK && code != EINTR;
  });
  if (!answered) {
    throw Error("'", folder.string(), "' is in use by another live job (", holder_of(folder),
                "); stop that, or use another folder");
  }
  if (code != 0) {
    log::warning(concat("[Checkpoints] '", folder.string(), "' cannot be locked (",
                        std::generic_category().message(code), "); see that no other job uses it"));
  }
}

bool FolderLock::was_taken(const fs::path& folder) {
  std::error_code ignored;
  if (!fs::is_regular_file(lock_file(folder), ignored)) return false;
  const auto holder = holder_of(folder);
  return holder.starts_with("process ") && holder.find(", job ") != std::string::npos;
}

void FolderLock::check_shared(const fs::path& folder, const std::string& token) {
  // A network file system may show a new file late.
  if (succeeds_within(5s, [&] { return holder_of(folder).ends_with(token); })) return;
  throw Error("'", folder.string(), "' is another folder for ", this_process(),
              " than for rank 0; use one on a file system that all hosts share");
}

}  // namespace tandem::detail
