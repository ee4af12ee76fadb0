#include "device/memory_meter.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <unordered_map>
#include <utility>

namespace tandem::detail {
namespace {

/// Wraps libtorch's CPU allocator, which keeps no totals. Tensors may outlive any meter, so it is
/// never destroyed.
class Counter final : public c10::Allocator {
 public:
  static Counter& instance() {
    static auto* const counter = new Counter;
    return *counter;
  }

  void join() {
    const std::scoped_lock lock(mutex_);
    if (meters_++ > 0) return;
    sizes_.clear();
    peak_ = live_ = 0;
    inner_ = c10::GetCPUAllocator();
    c10::SetCPUAllocator(this);
  }
  void leave() {
    const std::scoped_lock lock(mutex_);
    if (--meters_ == 0 && c10::GetCPUAllocator() == this) c10::SetCPUAllocator(inner_);
  }
  std::int64_t live() {
    const std::scoped_lock lock(mutex_);
    return live_;
  }
  std::int64_t take_peak() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(peak_, live_);
  }

  void add(void* data, std::int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    peak_ = std::max(peak_, live_ += bytes);
    sizes_[data] = bytes;
  }
  void remove(void* data) {
    const std::scoped_lock lock(mutex_);
    if (const auto size = sizes_.extract(data)) live_ -= size.mapped();
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    void* data = inner_.load()->raw_allocate(bytes);
    add(data, static_cast<std::int64_t>(bytes));
    return {data, data, release, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static void release(void* data) {
    instance().remove(data);
    // oneDNN frees through whichever allocator is current, so this may be an older block.
    instance().inner_.load()->raw_deallocate(data);
  }

  std::mutex mutex_;
  std::atomic<c10::Allocator*> inner_ = nullptr;
  int meters_ = 0;
  std::unordered_map<void*, std::int64_t> sizes_;
  std::int64_t live_ = 0;
  std::int64_t peak_ = 0;
};

// A process has one GPU.
std::atomic<std::int64_t> counted_on_gpu = 0;

// Whole blocks, as they take up the device: rounded to 512 bytes, and with cuBLAS's workspace.
auto allocated_on(c10::Device device) {
  return c10::getDeviceAllocator(device.type())->getDeviceStats(device.index()).allocated_bytes[0];
}

/// A GPU's allocator has one peak, so whoever resets it first passes it on to every meter.
class GpuPeaks {
 public:
  static GpuPeaks& instance() {
    static auto* const peaks = new GpuPeaks;  // a static engine may outlive other statics
    return *peaks;
  }

  /// Since this meter's last call.
  std::int64_t take(const MemoryMeter* meter, c10::Device device) {
    const std::scoped_lock lock(mutex_);
    auto& own = peaks_[meter];
    auto* allocator = c10::getDeviceAllocator(device.type());
    if (!allocator->initialized()) return 0;
    const auto latest = allocated_on(device).peak + counted_on_gpu;
    allocator->resetPeakStats(device.index());
    for (auto& [each, peak] : peaks_) peak = std::max(peak, latest);
    return std::exchange(own, 0);
  }
  void forget(const MemoryMeter* meter) {
    const std::scoped_lock lock(mutex_);
    peaks_.erase(meter);
  }

 private:
  std::mutex mutex_;
  std::map<const MemoryMeter*, std::int64_t> peaks_;
};

}  // namespace

MemoryMeter::MemoryMeter(c10::Device device) : device_(device) {
  if (device_.is_cpu()) {
    Counter::instance().join();
  } else {
    take_peak();  // discards the earlier peak
  }
}

MemoryMeter::~MemoryMeter() {
  if (device_.is_cpu()) {
    Counter::instance().leave();
  } else {
    GpuPeaks::instance().forget(this);
  }
}

std::shared_ptr<void> MemoryMeter::count(c10::Device device, const std::shared_ptr<void>& memory,
                                         std::int64_t bytes) {
  if (device.is_cpu()) {
    Counter::instance().add(memory.get(), bytes);
    return {memory.get(), [memory](void* data) { Counter::instance().remove(data); }};
  }
  counted_on_gpu += bytes;
  return {memory.get(), [memory, bytes](void*) { counted_on_gpu -= bytes; }};
}

std::int64_t MemoryMeter::live() const {
  if (device_.is_cpu()) return Counter::instance().live();
  return allocated_on(device_).current + counted_on_gpu;
}

std::int64_t MemoryMeter::take_peak() {
  if (device_.is_cpu()) return Counter::instance().take_peak();
  return GpuPeaks::instance().take(this, device_);
}

}  // namespace tandem::detail
