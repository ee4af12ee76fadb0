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

  /// Starts the time anew.
  void renew() { renewed_ = true; }

 private:
  std::atomic<bool> renewed_ = false;
  std::jthread thread_;
};

/// The limit for work that takes seconds even when all is well, such as the start of MPI.
Seconds lenient(Seconds timeout);

/// That of the latest World, or before the first that of tandem::run.
Seconds job_timeout();
/// Throws, in the name of `operation`, if the value cannot be a timeout.
void set_job_timeout(const char* operation, Seconds timeout);

/// Says whether the whole time has passed.
bool sleep_unless_stopped(const std::stop_token& stop, Seconds time);

}  // namespace tandem::detail
