#include <cstring>
#include <new>
#include <optional>
#include <utility>

#include "cpu/communicator.h"
#include "cpu/worker.h"
#include "devices.h"
#include "timeline.h"

namespace tandem::detail {
namespace {

// The calling thread's work is done by the time it is recorded, and the worker's is in order. So an
// event is the number of the worker's tasks that precede it, and only the host ever has to wait.
class CpuEvent final : public Event {
 public:
  explicit CpuEvent(Worker& worker) : worker_(worker) {}

  void record(Stream stream) override {
    tasks_ = stream.handle != nullptr ? worker_.submitted() : 0;
  }
  void block(Stream stream) override {
    if (!tasks_) throw Error("[Event] waited for before it was recorded");
    if (stream.handle == nullptr) worker_.wait(*tasks_);
  }
  void synchronize() override { block({}); }
  bool reached() const override { return tasks_ && worker_.finished() >= *tasks_; }

 private:
  Worker& worker_;
  std::optional<std::uint64_t> tasks_;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(MPI_Comm parent) : communicator_(parent, worker_) {}
  ~CpuBackend() override { worker_.stop(); }
  CpuBackend(const CpuBackend&) = delete;
  CpuBackend& operator=(const CpuBackend&) = delete;

  int device_index() const override { return 0; }
  std::string device_name() const override { return "cpu"; }
  bool has_fast_bf16() const override { return false; }
  void enter_thread() override {}

  Communicator& communicator() override { return communicator_; }
  Stream communication_stream() override { return {&worker_}; }
  Stream copy_stream() override { return {}; }
  Stream upload_stream() override { return {}; }
  Stream download_stream() override { return {}; }
  std::unique_ptr<Event> make_event() override { return std::make_unique<CpuEvent>(worker_); }
  void call(Stream stream, std::function<void()> function) override {
    if (stream.handle != nullptr) {
      worker_.submit(std::move(function));
    } else {
      function();
    }
  }

  Stamp stamp(Stream stream) override {
    if (stream.handle == nullptr) return Timeline::now();
    const auto time = std::make_shared<Clock::time_point>();
    worker_.submit([time] { *time = Clock::now(); });
    return [this, time, tasks = worker_.submitted()] {
      worker_.wait(tasks);
      return *time;
    };
  }
  std::shared_ptr<void> name_range(const char* /*kind*/, const std::string& /*name*/) override {
    return nullptr;
  }

  std::shared_ptr<void> allocate_pinned(std::size_t bytes) override {
    constexpr auto kAlignment = static_cast<std::align_val_t>(64);
    return {operator new(bytes, kAlignment), [](void* data) { operator delete(data, kAlignment); }};
  }
  void copy(void* to, const void* from, std::size_t bytes, Stream stream) override {
    call(stream, [=] { std::memcpy(to, from, bytes); });
  }

  void drain() override { worker_.wait(worker_.submitted()); }
  void close() override {
    worker_.stop();
    communicator_.close();
  }
  void abandon() noexcept override { worker_.stop(); }

 private:
  Worker worker_;
  MpiCommunicator communicator_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(MPI_Comm parent) {
  return std::make_unique<CpuBackend>(parent);
}

}  // namespace tandem::detail
