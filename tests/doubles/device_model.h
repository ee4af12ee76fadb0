#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "support/ordering.h"

// A strict model of a CUDA device, with host memory for device memory.
//
// The default stream stands for libtorch's compute stream, and runs its work at once, as CPU
// tensors do. Every other stream runs its work as late as CUDA would be allowed to. Since that
// cannot show every missing wait in the numbers, each access is also checked against vector clocks.
namespace tandem::test::doubles {

struct Stream {
  int id = 0;
  int device = 0;
  VectorClock clock;
  std::deque<std::function<void()>> queue;
  std::uint64_t queued = 0;
  std::uint64_t done = 0;
};

/// What a stream had queued when an event was recorded.
struct Snapshot {
  Stream* stream;
  std::uint64_t queued;
  VectorClock clock;
};

struct Event {
  int device = 0;
  std::optional<Snapshot> snapshot;
  bool queried = false;
  /// If it is timed, when its stream reached it.
  std::shared_ptr<std::chrono::steady_clock::time_point> time;
};

struct Range {
  const void* data;
  std::size_t bytes;
  bool writes;
};

using Lock = std::unique_lock<std::mutex>;
/// Every call below needs this.
Lock lock_model();

/// The calling thread's current device, 0 until it sets one.
int& current_device();
/// What the calling thread knows to have happened.
VectorClock& host_clock();

Stream* new_stream();
/// Null is the default stream. Another device's stream is a violation.
Stream& use_stream(void* handle, const char* call);
void enqueue(Lock& lock, Stream& stream, std::function<void()> work);
/// Declares what the stream's next operation touches.
void touch(Stream& stream, const Range& range, const std::string& what);
void forget_accesses(const Range& range);
/// Runs the snapshot's stream up to it.
void run_until(Lock& lock, const Snapshot& snapshot);
void report_violation(const std::string& violation);
/// Makes a violation end the process, in a program that has no test to fail. Needs no lock.
void exit_at_violations();

/// Whether this call is to fail. TANDEM_DOUBLES_FAIL=name:n makes it so from the n-th call on.
/// cudaStreamWaitEvent fails silently, as if it had been forgotten. With TANDEM_DOUBLES_HANG the
/// call never returns and keeps the lock, so that all others wait behind it, as in a driver.
bool should_fail(const char* call);
/// If set, cudaHostAlloc first calls it with the size, unlocked, and fails unless it says yes.
std::function<bool(std::size_t)>& host_alloc_hook();
/// If set, it hears of each collective as NCCL takes it: the call, the ranks in the world of its
/// communicator's members, and the stream's id.
using CollectiveHook = std::function<void(const char*, const std::vector<int>&, int)>;
CollectiveHook& collective_hook();
/// Makes the next cudaStreamWaitEvent do nothing, as if it had been forgotten. Needs no lock.
void forget_next_wait();
/// Likewise for every wait on a stream, or with null for none.
void forget_waits_of(void* stream);
bool is_wait_forgotten(void* stream);

}  // namespace tandem::test::doubles

// The linker's --wrap sends calls of `name` here. The extra step lets CUDA's headers rename it
// first.
#define TANDEM_DOUBLE_OF(name) __wrap_##name
#define TANDEM_DOUBLE(name) TANDEM_DOUBLE_OF(name)
