#include "kernels/cuda/slice_list.h"

#include <map>
#include <mutex>
#include <utility>

#include "device/device.h"
#include "device/upload.h"
#include "kernels/choice.h"

namespace tandem::detail::kernels {
namespace gpu {
namespace {

// The same addresses come in every step, so their tables are kept. They go by stream too, since
// libtorch's allocator orders a block's uses only on the one that took it.
struct KeptTables {
  using Key = std::pair<void*, std::vector<std::byte>>;
  static constexpr std::size_t kMost = 256;

  std::mutex mutex;
  std::map<Key, at::Tensor> tables;
};

KeptTables& kept_tables() {
  static auto* const instance = new KeptTables;
  return *instance;
}

}  // namespace

at::Tensor kept_table(std::span<const std::byte> bytes, c10::Device device) {
  KeptTables::Key key{compute_stream(device).handle, {bytes.begin(), bytes.end()}};
  auto& [mutex, tables] = kept_tables();
  const std::scoped_lock lock(mutex);
  if (const auto known = tables.find(key); known != tables.end()) return known->second;
  if (tables.size() == KeptTables::kMost) tables.clear();
  auto table = upload(bytes, device);
  return tables[std::move(key)] = std::move(table);
}

}  // namespace gpu

void free_slice_tables() {
  const std::scoped_lock lock(gpu::kept_tables().mutex);
  gpu::kept_tables().tables.clear();
}

}  // namespace tandem::detail::kernels
