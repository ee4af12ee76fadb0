#include <ATen/ATen.h>

#include <utility>
#include <vector>

#include "checkpoint/tensors.h"
#include "engine/state_dict.h"
#include "tandem/weights.h"

namespace tandem {
namespace {

using detail::StoredTensor;

/// Elements of a stored tensor, from `begin` on, and the tensor that they fill.
struct Transfer {
  StoredTensor from;
  std::int64_t begin;
  at::Tensor to;
};

Transfer plan_transfer(const StoredTensor& stored, at::IntArrayRef shape, std::int64_t begin,
                       const at::Tensor& to) {
  detail::check_fits(stored, stored.file->path(), to.scalar_type(), shape);
  return {stored, begin, to};
}

void check_equal(const Transfer& first, const Transfer& second) {
  const auto values = [](const Transfer& transfer) {
    auto tensor = at::empty_like(transfer.to, at::dtype(at::kFloat).device(at::kCPU),
                                 at::MemoryFormat::Contiguous);
    detail::fill(tensor, transfer.from, transfer.begin);
    return tensor;
  };
  if (values(first).allclose(values(second), 0, 0, true)) return;
  throw Error("'", first.from.name, "' and '", second.from.name,
              "' are tied in the model, but differ in '", second.from.file->path().string(), "'");
}

std::vector<Transfer> plan_import(const detail::StateDict& state, const std::filesystem::path& path,
                                  const ImportOptions& options) {
  auto stored = detail::open_safetensors(path);
  if (options.ignore)
    std::erase_if(stored, [&](const auto& entry) { return options.ignore(entry.first); });

  std::vector<Transfer> transfers;
  for (const auto& slice : state.slices()) {
    const auto before = transfers.size();
    for (const auto& name : slice.names) {
      const auto entry = stored.extract(name);
      if (!entry) continue;
      auto transfer = plan_transfer(entry.mapped(), slice.shape, slice.begin, slice.values);
      if (transfers.size() == before) {
        transfers.push_back(std::move(transfer));
      } else {
        check_equal(transfers.back(), transfer);
      }
    }
    if (transfers.size() == before)
      throw Error("'", path.string(), "' has no tensor '", slice.name(), "'");
  }
  for (const auto& [name, tensor] : state.buffers()) {
    if (const auto entry = stored.extract(name))
      transfers.push_back(plan_transfer(entry.mapped(), tensor.sizes(), 0, tensor));
  }
  if (!stored.empty()) {
    throw Error("'", path.string(), "' has a tensor '", stored.begin()->first,
                "' that the model lacks");
  }
  return transfers;
}

}  // namespace

void import_weights(Engine& engine, const std::filesystem::path& path,
                    const ImportOptions& options) {
  const detail::StateDict state(engine);
  if (!state.is_sharded()) return;
  state.check_idle("import_weights");
  std::vector<Transfer> transfers;
  state.world().host().all_or_none("import_weights", [&] {
    const auto paused = state.world().pause_timeout();
    transfers = plan_import(state, path, options);
  });
  state.write("import_weights", [&] {
    const auto paused = state.world().pause_timeout();
    for (const auto& [from, begin, to] : transfers) detail::fill(to, from, begin);
  });
}

}  // namespace tandem
