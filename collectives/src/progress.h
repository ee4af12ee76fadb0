#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "mpi_calls.h"

// What the watchdog sees of work with the disk. All of it is thread-safe.
namespace tandem::detail {

/// Between these, the calling thread's progress is counted. They nest, and each is progress itself.
void begin_counting_progress();
void end_counting_progress();
/// Says that the calling thread has finished a piece of its work. The end of a DiskCall does so.
void note_progress();
/// Grows with the progress that is counted.
std::uint64_t progress_count();

struct PendingDiskCall {
  /// Such as "its disk to write 'run/file'".
  std::string awaited;
  Clock::time_point since;
};
std::optional<PendingDiskCall> oldest_disk_call();

/// The most bytes to move in one call, so that even a very slow disk returns within the timeout.
std::int64_t bytes_per_disk_call();

}  // namespace tandem::detail
