#include "support/tensor_memory.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/util/ScopeExit.h>
#include <torch/types.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "cpu/window.h"
#include "support/job.h"
#include "tandem/collectives.h"

namespace tandem::test {
namespace {

class Meter final : public c10::Allocator {
 public:
  static Meter& instance() {
    static auto* const meter = new Meter;
    return *meter;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    void* data = c10::GetDefaultCPUAllocator()->raw_allocate(bytes);
    if (bytes > 64) {
      const std::scoped_lock lock(mutex_);
      const auto size = live_[data] = static_cast<std::int64_t>(bytes);
      memory_.allocated += size;
      memory_.kept += size;
      note_peak();
    }
    return {data, data, release, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  TensorMemory take() {
    const std::scoped_lock lock(mutex_);
    note_peak();
    live_.clear();
    windows_before_ = detail::Window::live_bytes();
    return std::exchange(memory_, {});
  }

 private:
  // The engine's shared buffers are tensors too, though they come from no allocator.
  void note_peak() {
    memory_.peak =
        std::max(memory_.peak, memory_.kept + detail::Window::live_bytes() - windows_before_);
  }

  static void release(void* data) {
    auto& meter = instance();
    const std::scoped_lock lock(meter.mutex_);
    if (const auto block = meter.live_.extract(data)) meter.memory_.kept -= block.mapped();
    c10::GetDefaultCPUAllocator()->raw_deallocate(data);
  }

  std::mutex mutex_;
  std::unordered_map<void*, std::int64_t> live_;
  TensorMemory memory_;
  std::int64_t windows_before_ = 0;
};

}  // namespace

TensorMemory measure_tensors(const std::function<void()>& action) {
  auto* usual = c10::GetCPUAllocator();
  const auto restore = c10::make_scope_exit([&] { c10::SetCPUAllocator(usual); });
  Meter::instance().take();
  c10::SetCPUAllocator(&Meter::instance());
  action();
  return Meter::instance().take();
}

TensorMemory measure_device_tensors(const std::function<void()>& action) {
  const auto where = device(world());
  if (where.is_cpu()) return measure_tensors(action);
  // cuBLAS and cuBLASLt take a workspace for good in each thread: this one, and autograd's.
  const auto x = torch::ones({8, 8}, where).requires_grad_();
  torch::linear(x, x, x[0]).mm(x).sum().backward();

  auto* allocator = c10::getDeviceAllocator(where.type());
  const auto requested = [&] {
    return allocator->getDeviceStats(where.index()).requested_bytes[0];
  };
  allocator->resetPeakStats(where.index());
  const auto before = requested();
  action();
  const auto after = requested();
  return {.allocated = after.allocated - before.allocated,
          .peak = after.peak - before.current,
          .kept = after.current - before.current};
}

std::int64_t room_for_scalars() { return device(world()).is_cpu() ? 0 : 16 * 512; }

}  // namespace tandem::test
