#include "device/host_memory.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <limits>
#include <map>
#include <mutex>

#include "device/available_memory.h"
#include "device/device.h"
#include "host_name.h"
#include "io/text.h"

namespace tandem::detail {

/// What tensors and readers share with a HostMemory, which they may outlive.
struct HostMemory::Account {
  std::atomic<HostMemory*> owner;
  std::atomic<std::int64_t> allocated = 0;
  std::int64_t allowed = std::numeric_limits<std::int64_t>::max();
  AvailableMemory measured;
  std::filesystem::path root = "/";

  std::mutex mutex;
  std::condition_variable reader_left;
  int readers = 0;
};

namespace {

/// The memory of all those tensors, by its address.
struct HostBlocks {
  static HostBlocks& instance() {
    static auto* const blocks = new HostBlocks;  // a static tensor may outlive other statics
    return *blocks;
  }

  std::mutex mutex;
  std::map<const void*, std::shared_ptr<HostMemory::Account>> accounts;
};

std::string size_text(std::int64_t bytes) { return format_bytes(static_cast<double>(bytes)); }

}  // namespace

HostMemory::HostMemory() : account_(std::make_shared<Account>()) { account_->owner = this; }

HostMemory::~HostMemory() { account_->owner = nullptr; }

HostMemory& HostMemory::of(WorldState& world) {
  auto& memory = world.shared<HostMemory>();
  memory.world_ = &world;
  return memory;
}

HostMemory* HostMemory::owner_of(const at::Tensor& tensor) {
  if (!tensor.has_storage() || tensor.numel() == 0) return nullptr;
  // The usual ways to the address throw for a unit's weights.
  const void* start = tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get();
  auto& [mutex, accounts] = HostBlocks::instance();
  const std::scoped_lock lock(mutex);
  const auto found = accounts.find(start);
  return found == accounts.end() ? nullptr : found->second->owner.load();
}

at::Device HostMemory::device() const { return tensor_device(*world_); }

void HostMemory::measure(const std::filesystem::path& root) {
  account_->root = root;
  account_->measured = available_memory(root);
  const auto part = account_->measured.bytes / world_->placement().local_size;
  const auto held = allocated();
  account_->allowed = held + std::min(part, std::numeric_limits<std::int64_t>::max() - held);
}

const std::filesystem::path& HostMemory::system_root() const { return account_->root; }

void HostMemory::throw_too_little(const std::string& problem) const {
  throw Error("[offload] too little host memory on ", host_name(), ": ", problem,
              ". Give the job more memory or more hosts",
              state_dtype_ == at::kBFloat16
                  ? ""
                  : ", or halve the state with state_dtype bf16 (--state-dtype bf16)",
              world_->device_kind() == DeviceKind::kCpu
                  ? ". On CPU ranks offloading gains nothing, since all is in host memory anyway"
                  : ", or do not offload");
}

// What is available now cannot be divided among the ranks, since some may have allocated already.
void HostMemory::require(std::int64_t bytes, std::string_view what) const {
  const auto held = allocated();
  const auto need = concat("this rank holds ", size_text(held), " and needs ", size_text(bytes),
                           " more for ", what, ", but ");
  if (bytes > account_->allowed - held) {
    throw_too_little(concat(
        need, "may have ", size_text(account_->allowed), ": ", account_->measured.limit, " leaves ",
        size_text(account_->measured.bytes), " for ", world_->placement().local_size, " rank(s)"));
  }
  if (const auto now = available_memory(account_->root); bytes > now.bytes)
    throw_too_little(concat(need, now.limit, " leaves ", size_text(now.bytes)));
}

at::Tensor HostMemory::allocate(std::int64_t length, at::ScalarType dtype, std::string_view what) {
  if (length == 0) return at::empty({0}, dtype);
  const auto bytes = length * static_cast<std::int64_t>(c10::elementSize(dtype));
  require(bytes, what);
  std::shared_ptr<void> memory;
  try {
    memory = world_->backend().allocate_pinned(bytes);
  } catch (const std::exception& error) {
    throw_too_little(
        concat(size_text(bytes), " for ", what, " could not be pinned (", error.what(), ")"));
  }

  auto& blocks = HostBlocks::instance();
  {
    const std::scoped_lock lock(blocks.mutex);
    blocks.accounts[memory.get()] = account_;
  }
  account_->allocated += bytes;
  const auto release = [memory, bytes, &blocks](void* start) {
    const std::scoped_lock lock(blocks.mutex);
    blocks.accounts.extract(start).mapped()->allocated -= bytes;
  };
  return at::from_blob(memory.get(), {length}, release, at::dtype(dtype)).zero_();
}

std::int64_t HostMemory::allocated() const { return account_->allocated; }

std::shared_ptr<void> HostMemory::hold_for_reading() {
  const std::scoped_lock lock(account_->mutex);
  ++account_->readers;
  return {account_.get(), [account = account_](void*) {
            const std::scoped_lock leaving(account->mutex);
            --account->readers;
            account->reader_left.notify_all();
          }};
}

void HostMemory::wait_for_readers() {
  std::unique_lock lock(account_->mutex);
  if (account_->readers == 0) return;
  const auto pause = world_->pause_timeout();
  account_->reader_left.wait(lock, [this] { return account_->readers == 0; });
}

}  // namespace tandem::detail
