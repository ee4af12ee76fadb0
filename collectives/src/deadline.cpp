#include "deadline.h"

#include <algorithm>
#include <cmath>
#include <condition_variable>
#include <mutex>

#include "tandem/error.h"
#include "tandem/world.h"

namespace tandem::detail {
namespace {

constexpr Seconds kDefaultTimeout = WorldOptions().timeout;
std::atomic<Seconds> latest_timeout = kDefaultTimeout;

}  // namespace

Deadline::Deadline(Seconds limit, const std::string& who, const std::string& awaited)
    : thread_([this, limit, who, awaited](const std::stop_token& stop) {
        // In short waits, so that a suspension counts as one of them.
        constexpr Seconds kSlice(0.25);
        for (Seconds waited{}; waited < limit;) {
          if (!sleep_unless_stopped(stop, kSlice)) return;
          waited = renewed_.exchange(false) ? Seconds() : waited + kSlice;
        }
        abort_job(concat("timeout: ", who, " waited ", limit.count(), " s for ", awaited,
                         ". If such a pause is normal, raise the timeout"));
      }) {}

Seconds lenient(Seconds timeout) { return std::max(Seconds(10), timeout); }

Seconds job_timeout() { return latest_timeout; }

void set_job_timeout(const char* operation, Seconds timeout) {
  if (std::isnan(timeout.count()) || timeout < Seconds(1))
    throw Error("[", operation, "] timeout is ", timeout.count(), " s; use 1 s or more");
  latest_timeout = timeout;
}

bool sleep_unless_stopped(const std::stop_token& stop, Seconds time) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, time, [] { return false; });
  return !stop.stop_requested();
}

}  // namespace tandem::detail
