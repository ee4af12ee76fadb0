#include <ATen/ATen.h>

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "checkpoint/tensors.h"
#include "engine/fingerprint.h"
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
  /// Of a frozen parameter.
  detail::Origin* origin = nullptr;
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

// The stored tensors that are not ignored, by the model's names for them.
detail::StoredTensors open_for_import(const std::filesystem::path& path,
                                      const ImportOptions& options) {
  detail::StoredTensors renamed;
  for (const auto& [name, tensor] : detail::open_safetensors(path)) {
    if (options.ignore && options.ignore(name)) continue;
    const auto [other, is_new] =
        renamed.emplace(options.rename ? options.rename(name) : name, tensor);
    if (is_new) continue;
    throw Error("'", other->second.name, "' and '", name, "' in '", path.string(),
                "' would both be loaded as '", other->first, "'");
  }
  return renamed;
}

// The names of all adapters' matrices if the files hold none, as those of a base model do.
std::set<std::string> absent_adapters(const detail::StateDict& state,
                                      const detail::StoredTensors& stored) {
  std::set<std::string> names;
  for (const auto& adapter : state.adapters()) names.insert({adapter.a, adapter.b});
  if (std::ranges::any_of(names, [&](const auto& name) { return stored.contains(name); }))
    names.clear();
  return names;
}

// The fingerprint is of the file's values, so that it does not depend on the compute dtype.
void import_frozen(const Transfer& transfer, const std::filesystem::path& path) {
  const auto& [from, begin, to, origin] = transfer;
  const auto dtype = detail::dtype_of(from);
  *origin = {.path = path, .name = from.name};
  if (to.scalar_type() != dtype && to.scalar_type() != at::kFloat) origin->exact = from;
  for (std::int64_t done = 0; done < to.numel(); done += detail::kStagedElements) {
    const auto piece = to.slice(0, done, done + detail::kStagedElements);
    const auto staged = at::empty({piece.numel()}, dtype);
    from.read(begin + done, staged.numel(), staged.data_ptr());
    const auto values = staged.to(to.device());
    origin->fingerprint += detail::fingerprint_of(values, begin + done);
    piece.copy_(values);
  }
}

std::vector<Transfer> plan_import(const detail::StateDict& state, const std::filesystem::path& path,
                                  const ImportOptions& options) {
  auto stored = open_for_import(path, options);
  const auto absent = absent_adapters(state, stored);
  const auto is_kept = [&](const std::string& name) {
    return absent.contains(name) || (options.keep && options.keep(name));
  };

  std::vector<Transfer> transfers;
  for (const auto& slice : state.all_slices()) {
    if (std::ranges::any_of(slice.names, is_kept)) {
      for (const auto& name : slice.names) stored.erase(name);
      continue;
    }
    const auto before = transfers.size();
    for (const auto& name : slice.names) {
      const auto entry = stored.extract(name);
      if (!entry) continue;
      auto transfer = plan_transfer(entry.mapped(), slice.shape, slice.begin, slice.values);
      transfer.origin = slice.origin;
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
    if (const auto entry = stored.extract(name); entry && !is_kept(name))
      transfers.push_back(plan_transfer(entry.mapped(), tensor.sizes(), 0, tensor));
  }
  if (!stored.empty()) {
    throw Error("'", path.string(), "' has a tensor '", stored.begin()->second.name,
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
    for (const auto& transfer : transfers) {
      if (transfer.origin != nullptr) {
        import_frozen(transfer, std::filesystem::absolute(path));
      } else {
        detail::fill(transfer.to, transfer.from, transfer.begin);
      }
    }
  });
}

}  // namespace tandem
