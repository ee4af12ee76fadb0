#include <algorithm>
#include <exception>
#include <utility>

#include "cuda/clock.h"
#include "cuda/communicator.h"
#include "cuda/handles.h"
#include "devices.h"
#include "host_name.h"

// Headers alone. Their calls do nothing unless a profiler has been injected.
#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#define TANDEM_HAS_NVTX
#endif

namespace tandem::detail {
namespace {

cudaDeviceProp properties_of(int device) {
  cudaDeviceProp properties{};
  check_cuda(cudaGetDeviceProperties(&properties, device), "cudaGetDeviceProperties");
  return properties;
}

// A launcher may show a rank one GPU, or only those near its cores. Ranks that are shown the same
// ones take them in turn.
int select_device(HostChannel& host, const Placement& placement) {
  const int count = find_gpus().count;
  std::string shown = host_name();
  for (int device = 0; count < placement.local_size && device < count; ++device) {
    const auto uuid = properties_of(device).uuid;
    shown.append(uuid.bytes, sizeof(uuid.bytes));
  }
  const auto all = host.all_gather("World", shown);
  int device = placement.local_rank;
  if (count == 1) {
    device = 0;
  } else if (count < placement.local_size) {
    if (const auto ranks = std::ranges::count(all, shown); ranks > count) {
      throw Error("[World] ", ranks, " ranks share a host with ", count,
                  " GPUs; start at most one rank per GPU");
    }
    device = static_cast<int>(std::count(all.begin(), all.begin() + host.rank(), shown));
  }
  check_cuda(cudaSetDevice(device), "cudaSetDevice");
  return device;
}

void await_stream(const CudaStream& stream) {
  CudaEvent idle;
  idle.record(stream.get());
  idle.synchronize();
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(HostChannel& host, Journal& journal, Watchdog& watchdog, const Placement& placement)
      : device_(select_device(host, placement)), properties_(properties_of(device_)) {
    check_gpus_not_shared(host, {properties_.uuid.bytes, sizeof(properties_.uuid.bytes)});
    const auto id = NcclCommunicator::share_id(host);
    const Watchdog::Wait wait(watchdog, journal.add("starting NCCL"));
    communicator_ = std::make_unique<NcclCommunicator>(id, host.rank(), host.size(), device_,
                                                       communication_.get());
  }

  int device_index() const override { return device_; }
  std::string device_name() const override { return properties_.name; }
  bool has_fast_bf16() const override { return properties_.major >= 8; }
  void enter_thread() override { check_cuda(cudaSetDevice(device_), "cudaSetDevice"); }

  Communicator& communicator() override { return *communicator_; }
  Stream communication_stream() override { return communication_.get(); }
  Stream copy_stream() override { return copy_.get(); }
  Stream upload_stream() override { return upload_.get(); }
  Stream download_stream() override { return download_.get(); }
  std::unique_ptr<Event> make_event() override { return std::make_unique<CudaEvent>(); }
  void call(Stream stream, std::function<void()> function) override {
    using Function = std::function<void()>;
    const auto run = [](void* data) {
      (*std::unique_ptr<Function>(static_cast<Function*>(data)))();
    };
    check_cuda(cudaLaunchHostFunc(native(stream), run, new Function(std::move(function))),
               "cudaLaunchHostFunc");
  }

  Stamp stamp(Stream stream) override { return clock_->stamp(stream); }
  std::shared_ptr<void> name_range([[maybe_unused]] const char* kind,
                                   [[maybe_unused]] const std::string& name) override {
#ifdef TANDEM_HAS_NVTX
    return {nullptr, [range = nvtxRangeStartA((kind + (' ' + name)).c_str())](void*) {
              nvtxRangeEnd(range);
            }};
#else
    return nullptr;
#endif
  }

  std::shared_ptr<void> allocate_pinned(std::size_t bytes) override {
    void* data = nullptr;
    const auto status = cudaHostAlloc(&data, bytes, cudaHostAllocDefault);
    // A caller may go on without the memory, and libtorch's next launch must not find this error.
    if (status != cudaSuccess) cudaGetLastError();
    check_cuda(status, "cudaHostAlloc");
    return {data, [](void* pinned) {
              // Freeing waits for the device, which may be waiting for a rank that has failed.
              if (std::uncaught_exceptions() == 0) cudaFreeHost(pinned);
            }};
  }
  void copy(void* to, const void* from, std::size_t bytes, Stream stream) override {
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, native(stream)),
               "cudaMemcpyAsync");
  }

  void drain() override { await_stream(communication_); }
  void close() override {
    // An update that threw has left its transfers running, on memory that is freed next.
    await_stream(upload_);
    await_stream(download_);
    communicator_->close();
  }
  // Aborting a blocking communicator is unsafe; its kernels end with the process.
  void abandon() noexcept override {}

 private:
  int device_;
  cudaDeviceProp properties_;
  CudaStream communication_{true};
  CudaStream copy_{false};
  CudaStream upload_{false};
  CudaStream download_{false};
  std::shared_ptr<CudaClock> clock_ = std::make_shared<CudaClock>();
  std::unique_ptr<NcclCommunicator> communicator_;
};

}  // namespace

Gpus find_gpus() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return {.count = count, .problem = "CUDA sees no device"};
  cudaGetLastError();
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return {.problem = "no NVIDIA driver is loaded"};
  if (status != cudaErrorInsufficientDriver) return {.problem = cudaGetErrorString(status)};
  return {.problem = concat("the driver supports CUDA ", driver / 1000, ".", driver % 1000 / 10,
                            ", but this libtorch needs CUDA ", CUDART_VERSION / 1000,
                            "; update the driver, or build against a libtorch that matches it")};
}

std::unique_ptr<Backend> make_cuda_backend(HostChannel& host, Journal& journal, Watchdog& watchdog,
                                           const Placement& placement) {
  return std::make_unique<CudaBackend>(host, journal, watchdog, placement);
}

}  // namespace tandem::detail
