#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "doubles/device_model.h"

using namespace tandem::test;           // NOLINT(google-build-using-namespace)
using namespace tandem::test::doubles;  // NOLINT(google-build-using-namespace)

namespace {

using Host = std::chrono::steady_clock;

/// A digit for each GPU that this process sees. TANDEM_DOUBLES_GPUS sets them.
std::string_view visible_gpus() {
  const char* setting = std::getenv("TANDEM_DOUBLES_GPUS");
  return setting != nullptr ? setting : "0123";
}

std::map<const char*, std::size_t>& pinned() {
  static std::map<const char*, std::size_t> blocks;
  return blocks;
}

bool is_pinned(const void* data, std::size_t bytes) {
  const auto* begin = static_cast<const char*>(data);
  auto block = pinned().upper_bound(begin);
  if (block == pinned().begin()) return false;
  --block;
  return begin + bytes <= block->first + block->second;
}

/// The sources of the copies that are queued and have not run.
std::list<Range>& unread_sources() {
  static std::list<Range> sources;
  return sources;
}

bool is_yet_to_be_read(const void* data, std::size_t bytes) {
  const auto begin = reinterpret_cast<std::uintptr_t>(data);
  return std::ranges::any_of(unread_sources(), [&](const Range& source) {
    const auto start = reinterpret_cast<std::uintptr_t>(source.data);
    return start < begin + bytes && begin < start + source.bytes;
  });
}

Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

// CUDA would let the wait pass, having waited for nothing.
const Snapshot* recorded(cudaEvent_t handle, const char* call) {
  const auto& snapshot = event_of(handle).snapshot;
  if (!snapshot) report_violation(std::string(call) + " before the event was recorded");
  return snapshot ? &*snapshot : nullptr;
}

}  // namespace

extern "C" {

cudaError_t TANDEM_DOUBLE(cudaGetLastError)() { return cudaSuccess; }

cudaError_t TANDEM_DOUBLE(cudaDriverGetVersion)(int* version) {
  *version = 11040;
  return cudaSuccess;
}

cudaError_t TANDEM_DOUBLE(cudaGetDeviceCount)(int* count) {
  const auto lock = lock_model();
  *count = static_cast<int>(visible_gpus().size());
  return should_fail("cudaGetDeviceCount") ? cudaErrorInsufficientDriver : cudaSuccess;
}

cudaError_t TANDEM_DOUBLE(cudaSetDevice)(int device) {
  if (device < 0 || device >= std::ssize(visible_gpus())) return cudaErrorInvalidDevice;
  current_device() = visible_gpus()[device] - '0';
  return cudaSuccess;
}

cudaError_t TANDEM_DOUBLE(cudaGetDeviceProperties)(cudaDeviceProp* properties, int device) {
  *properties = {.name = "CUDA double"};
  if (const char* name = std::getenv("TANDEM_DOUBLES_NAME"))
    std::strncpy(properties->name, name, sizeof(properties->name) - 1);
  const char* setting = std::getenv("TANDEM_DOUBLES_CAPABILITY");  // such as 80, for sm_80
  const int capability = setting != nullptr ? std::stoi(setting) : 90;
  properties->major = capability / 10;
  properties->minor = capability % 10;
  properties->multiProcessorCount = 2;
  properties->uuid.bytes[0] = visible_gpus().at(device);
  return cudaSuccess;
}

cudaError_t TANDEM_DOUBLE(cudaDeviceGetStreamPriorityRange)(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t TANDEM_DOUBLE(cudaStreamCreateWithPriority)(cudaStream_t* stream, unsigned flags,
                                                        int /*priority*/) {
  const auto lock = lock_model();
  if (flags != cudaStreamNonBlocking)
    report_violation("a blocking stream cannot overlap the default one");
  *stream = reinterpret_cast<cudaStream_t>(new_stream());
  return cudaSuccess;
}

cudaError_t TANDEM_DOUBLE(cudaStreamDestroy)(cudaStream_t /*stream*/) { return cudaSuccess; }

cudaError_t TANDEM_DOUBLE(cudaEventCreateWithFlags)(cudaEvent_t* event, unsigned flags) {
  const auto lock = lock_model();
  if ((flags & cudaEventBlockingSync) == 0) report_violation("an event spins");
  *event = reinterpret_cast<cudaEvent_t>(new Event{.device = current_device()});
  if ((flags & cudaEventDisableTiming) == 0)
    event_of(*event).time = std::make_shared<Host::time_point>();
  return cudaSuccess;
}

cudaError_t TANDEM_DOUBLE(cudaEventDestroy)(cudaEvent_t event) {
  delete &event_of(event);
  return cudaSuccess;
}

cudaError_t TANDEM_DOUBLE(cudaEventRecord)(cudaEvent_t event, cudaStream_t handle) {
  auto lock = lock_model();
  if (should_fail("cudaEventRecord")) return cudaErrorIllegalAddress;
  Stream& stream = use_stream(handle, "cudaEventRecord");
  if (event_of(event).device != stream.device) return cudaErrorInvalidResourceHandle;
  const auto time = event_of(event).time;
  if (time) enqueue(lock, stream, [time] { *time = Host::now(); });
  event_of(event) = {stream.device, Snapshot{&stream, stream.queued, stream.clock}, false, time};
  return cudaSuccess;
}

cudaError_t TANDEM_DOUBLE(cudaEventElapsedTime)(float* milliseconds, cudaEvent_t start,
                                                cudaEvent_t end) {
  const auto lock = lock_model();
  for (const auto& event : {event_of(start), event_of(end)}) {
    if (!event.time || !event.snapshot) return cudaErrorInvalidResourceHandle;
    if (event.snapshot->stream->done < event.snapshot->queued) return cudaErrorNotReady;
  }
  *milliseconds =
      std::chrono::duration<float, std::milli>(*event_of(end).time - *event_of(start).time).count();
  return cudaSuccess;
}

cudaError_t TANDEM_DOUBLE(cudaStreamWaitEvent)(cudaStream_t handle, cudaEvent_t event,
                                               unsigned /*flags*/) {
  auto lock = lock_model();
  Stream& stream = use_stream(handle, "cudaStreamWaitEvent");
  const auto* snapshot = recorded(event, "cudaStreamWaitEvent");
  if (event_of(event).time) report_violation("a stream waits for a timed event, which is slower");
  if (snapshot == nullptr || is_wait_forgotten(handle) || should_fail("cudaStreamWaitEvent"))
    return cudaSuccess;
  merge(stream.clock, snapshot->clock);
  enqueue(lock, stream, [goal = *snapshot] {
    auto inner = lock_model();
    run_until(inner, goal);
  });
  return cudaSuccess;
}

cudaError_t TANDEM_DOUBLE(cudaEventSynchronize)(cudaEvent_t event) {
  auto lock = lock_model();
  if (const auto* snapshot = recorded(event, "cudaEventSynchronize")) {
    merge(host_clock(), snapshot->clock);
    run_until(lock, *snapshot);
  }
  return cudaSuccess;
}

// Only its wait for compute is modelled.
cudaError_t TANDEM_DOUBLE(cudaDeviceSynchronize)() {
  const auto lock = lock_model();
  merge(host_clock(), use_stream(nullptr, "cudaDeviceSynchronize").clock);
  return cudaSuccess;
}

cudaError_t TANDEM_DOUBLE(cudaEventQuery)(cudaEvent_t event) {
  const auto lock = lock_model();
  if (event_of(event).device != current_device())
    report_violation("cudaEventQuery on a thread with another current device");
  const auto* snapshot = recorded(event, "cudaEventQuery");
  if (snapshot == nullptr) return cudaSuccess;
  // Nothing is ever ready when first asked.
  if (!std::exchange(event_of(event).queried, true) || snapshot->stream->done < snapshot->queued) {
    return cudaErrorNotReady;
  }
  merge(host_clock(), snapshot->clock);
  return cudaSuccess;
}

cudaError_t TANDEM_DOUBLE(cudaLaunchHostFunc)(cudaStream_t handle, cudaHostFn_t function,
                                              void* data) {
  auto lock = lock_model();
  enqueue(lock, use_stream(handle, "cudaLaunchHostFunc"), [=] { function(data); });
  return cudaSuccess;
}

cudaError_t TANDEM_DOUBLE(cudaHostAlloc)(void** data, std::size_t bytes, unsigned /*flags*/) {
  auto lock = lock_model();
  const auto hook = host_alloc_hook();
  lock.unlock();
  if (hook && !hook(bytes)) return cudaErrorMemoryAllocation;
  lock.lock();
  if (should_fail("cudaHostAlloc")) return cudaErrorMemoryAllocation;
  *data = std::aligned_alloc(64, (bytes + 63) / 64 * 64);
  pinned()[static_cast<const char*>(*data)] = bytes;
  forget_accesses({*data, bytes, true});
  return cudaSuccess;
}

// The memory is never used again, since the wait for the device that this implies is not modelled.
cudaError_t TANDEM_DOUBLE(cudaFreeHost)(void* data) {
  const auto lock = lock_model();
  return std::exchange(pinned().at(static_cast<const char*>(data)), 0) > 0 ? cudaSuccess
                                                                           : cudaErrorInvalidValue;
}

cudaError_t TANDEM_DOUBLE(cudaMemcpyAsync)(void* to, const void* from, std::size_t bytes,
                                           cudaMemcpyKind /*kind*/, cudaStream_t handle) {
  auto lock = lock_model();
  Stream& stream = use_stream(handle, "cudaMemcpyAsync");
  if (is_pinned(to, bytes) == is_pinned(from, bytes))
    report_violation("a copy is not between pinned and device memory");
  touch(stream, {from, bytes, false}, "a copy's source");
  touch(stream, {to, bytes, true}, "a copy's destination");
  // A read that comes too early finds NaN, unless an earlier copy still needs what is there.
  if (!is_yet_to_be_read(to, bytes)) std::memset(to, 0xff, bytes);
  const auto source = unread_sources().insert(unread_sources().end(), {from, bytes, false});
  enqueue(lock, stream, [=] {
    std::memcpy(to, from, bytes);
    const auto inner = lock_model();
    unread_sources().erase(source);
  });
  return cudaSuccess;
}

}  // extern "C"
