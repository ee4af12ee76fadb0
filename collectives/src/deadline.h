#pragma once

#include <atomic>
#include <stop_token>
#include <string>
#include <thread>

#include "mpi_calls.h"

namespace tandem::detail {

/// Ends the job unless it is destroyed or renewed in time. It is for what no watchdog can cover,
/// and needs neither MPI nor a World. Time for which the process is suspended does not count.
class Deadline {
 public:
  /// The cause is "timeout: WHO waited N s for AWAITED".
  Deadline(Seconds limit, const std::string& who, const std::string& awaited);

  /// Restarts the clock.
  void renew() { renewed_ = true; }

 private:
  std::atomic<bool> renewed_ = false;
  std::jthread thread_;
};

/// `timeout`, but at least 10 s: for work that is slow even when all is well, such as starting MPI.
Seconds lenient(Seconds timeout);

/// The timeout of the latest World, or of tandem::run before there is one.
Seconds job_timeout();
/// Throws, in the name of `operation`, if the value cannot be a timeout.
void set_job_timeout(const char* operation, Seconds timeout);

/// Returns false if it was stopped early.
bool sleep_unless_stopped(const std::stop_token& stop, Seconds time);

}  // namespace tandem::detail
