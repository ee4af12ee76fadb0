#include "cuda/clock.h"

#include "mpi_calls.h"

namespace tandem::detail {

Stamp CudaClock::stamp(Stream stream) {
  const auto event = std::make_shared<CudaEvent>(true);
  event->record(stream);
  return [clock = shared_from_this(), event] { return clock->time_of(*event); };
}

Clock::time_point CudaClock::time_of(CudaEvent& event) {
  event.synchronize();
  // CUDA gives milliseconds as a float, which is exact to a microsecond only for some seconds.
  if (Clock::now() - anchored_at_ > std::chrono::seconds(5)) {
    anchor_.record(idle_.get());
    anchor_.synchronize();
    anchored_at_ = Clock::now();
  }
  return anchored_at_ + std::chrono::duration_cast<Clock::duration>(event.since(anchor_));
}

}  // namespace tandem::detail
