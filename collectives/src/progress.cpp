#include "progress.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <vector>

#include "deadline.h"
#include "tandem/disk_call.h"
#include "tandem/error.h"

namespace tandem {
namespace detail {
namespace {

struct Pending {
  struct Call {
    const DiskCall* owner;
    const char* action;
    const std::filesystem::path* path;
    Clock::time_point since;
  };
  std::mutex mutex;         // never held during a call
  std::vector<Call> calls;  // the oldest first
};

// Never destroyed, since other threads may read files while the process exits.
Pending& pending() {
  static auto* const instance = new Pending;
  return *instance;
}

std::atomic<std::uint64_t> progress_events = 0;
// By thread, so that a loader's reads cannot hide a checkpoint that is stuck.
thread_local int counting_depth = 0;

}  // namespace

void begin_counting_progress() {
  ++counting_depth;
  note_progress();
}

void end_counting_progress() {
  note_progress();
  --counting_depth;
}

void note_progress() {
  if (counting_depth > 0) ++progress_events;
}

std::uint64_t progress_count() { return progress_events; }

std::optional<PendingDiskCall> oldest_disk_call() {
  const std::scoped_lock lock(pending().mutex);
  if (pending().calls.empty()) return std::nullopt;
  const auto& call = pending().calls.front();
  return PendingDiskCall{concat("its disk to ", call.action, " '", call.path->string(), "'"),
                         call.since};
}

std::int64_t bytes_per_disk_call() {
  constexpr double kSlowestRate = 16 << 10;  // bytes per second
  constexpr double kMost = 64 << 20;
  return static_cast<std::int64_t>(std::min(kMost, kSlowestRate * job_timeout().count()));
}

}  // namespace detail

DiskCall::DiskCall(const char* action, const std::filesystem::path& path) {
  const std::scoped_lock lock(detail::pending().mutex);
  detail::pending().calls.push_back({this, action, &path, detail::Clock::now()});
}

DiskCall::~DiskCall() {
  detail::note_progress();
  const std::scoped_lock lock(detail::pending().mutex);
  std::erase_if(detail::pending().calls, [this](const auto& call) { return call.owner == this; });
}

}  // namespace tandem
