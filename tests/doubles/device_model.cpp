#include "doubles/device_model.h"

#include <atomic>
#include <cstdlib>
#include <list>
#include <string_view>
#include <thread>
#include <utility>

#include "support/job.h"
#include "tandem/log.h"

namespace tandem::test {
namespace doubles {
namespace {

struct Model {
  std::mutex mutex;
  std::list<Stream> streams = std::list<Stream>(1);
  AccessLog accesses;
  std::vector<std::string> violations;
  bool exits = false;
  int calls_towards_failure = 0;
  std::function<bool(std::size_t)> host_alloc_hook;
  CollectiveHook collective_hook;
  std::atomic<bool> forget_next = false;
  std::atomic<void*> forgetful_stream = nullptr;
};

Model& model() {
  static auto* const instance = new Model;
  return *instance;
}

AccessLog::Access access_to(const Range& range, const std::string& what) {
  const auto begin = reinterpret_cast<std::uintptr_t>(range.data);
  return {begin, begin + range.bytes, range.writes, what};
}

}  // namespace

Lock lock_model() { return Lock(model().mutex); }

int& current_device() {
  thread_local int device = 0;
  return device;
}

VectorClock& host_clock() {
  thread_local VectorClock clock;
  return clock;
}

Stream* new_stream() {
  auto& streams = model().streams;
  streams.front().device = current_device();  // each process uses one device
  return &streams.emplace_back(
      Stream{.id = static_cast<int>(streams.size()), .device = current_device()});
}

Stream& use_stream(void* handle, const char* call) {
  Stream& stream = handle != nullptr ? *static_cast<Stream*>(handle) : model().streams.front();
  if (stream.device != current_device())
    report_violation(std::string(call) + " on a thread with another current device");
  merge(stream.clock, host_clock());
  return stream;
}

void enqueue(Lock& lock, Stream& stream, std::function<void()> work) {
  stream.queue.push_back(std::move(work));
  ++stream.queued;
  if (stream.id == 0) run_until(lock, {&stream, stream.queued, {}});
}

void touch(Stream& stream, const Range& range, const std::string& what) {
  if (range.bytes == 0) return;
  if (const auto race = model().accesses.add(access_to(range, what), stream.id, stream.clock))
    report_violation(*race);
}

void forget_accesses(const Range& range) {
  const auto access = access_to(range, "");
  model().accesses.forget(access.begin, access.end);
}

void run_until(Lock& lock, const Snapshot& snapshot) {
  Stream& stream = *snapshot.stream;
  for (const auto goal = snapshot.queued; stream.done < goal; ++stream.done) {
    const auto work = std::move(stream.queue.front());
    stream.queue.pop_front();
    lock.unlock();  // a collective waits for other ranks, and the watchdog must get in meanwhile
    work();
    lock.lock();
  }
}

void report_violation(const std::string& violation) {
  model().violations.push_back("CUDA doubles: " + violation);
  if (!model().exits) return;
  log::error(model().violations.back());
  std::_Exit(1);
}

void exit_at_violations() { model().exits = true; }

bool should_fail(const char* call) {
  const auto is_due = [prefix = std::string(call) + ":"](const char* variable) {
    const char* setting = std::getenv(variable);
    if (setting == nullptr || !std::string_view(setting).starts_with(prefix)) return false;
    return ++model().calls_towards_failure >= std::stoi(setting + prefix.size());
  };
  if (is_due("TANDEM_DOUBLES_HANG")) std::this_thread::sleep_for(std::chrono::hours(1));
  return is_due("TANDEM_DOUBLES_FAIL");
}

std::function<bool(std::size_t)>& host_alloc_hook() { return model().host_alloc_hook; }

CollectiveHook& collective_hook() { return model().collective_hook; }

void forget_next_wait() { model().forget_next = true; }

void forget_waits_of(void* stream) { model().forgetful_stream = stream; }

bool is_wait_forgotten(void* stream) {
  return model().forget_next.exchange(false) ||
         (stream != nullptr && stream == model().forgetful_stream);
}

}  // namespace doubles

bool uses_doubles() { return true; }

void compute_touches(const void* data, std::size_t bytes, bool writes, const char* what) {
  const auto lock = doubles::lock_model();
  doubles::touch(doubles::use_stream(nullptr, what), {data, bytes, writes}, what);
}

void host_writes(const void* data, std::size_t bytes, const char* what) {
  const auto lock = doubles::lock_model();
  const auto access = doubles::access_to({data, bytes, true}, what);
  if (const auto race = doubles::model().accesses.conflict(access, doubles::host_clock()))
    doubles::report_violation(*race);
}

std::vector<std::string> take_violations() {
  const auto lock = doubles::lock_model();
  return std::exchange(doubles::model().violations, {});
}

}  // namespace tandem::test
