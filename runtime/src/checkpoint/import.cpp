#include <ATen/ATen.h>

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "checkpoint/parts.h"
#include "checkpoint/tensors.h"
#include "engine/fingerprint.h"
#include "engine/state_dict.h"
#include "tandem/weights.h"

namespace tandem {
namespace {

/// Elements of a stored tensor, from `begin` on, and the tensor that they fill.
struct Transfer {
  detail::StoredParts from;
  std::int64_t begin;
  at::Tensor to;
  /// Of a frozen parameter.
  detail::Origin* origin = nullptr;
};

void fill_from_parts(const at::Tensor& to, const detail::StoredParts& from, std::int64_t begin) {
  if (from.size() == 1) return detail::fill(to, from.front(), begin);
  for (const auto& piece : detail::pieces_of(from, begin, to.numel()))
    to.detach().narrow(0, piece.place - begin, piece.count).copy_(piece.read());
}

void check_equal(const Transfer& first, const Transfer& second) {
  const auto values = [](const Transfer& transfer) {
    auto tensor = at::empty_like(transfer.to, at::dtype(at::kFloat).device(at::kCPU),
                                 at::MemoryFormat::Contiguous);
    fill_from_parts(tensor, transfer.from, transfer.begin);
    return tensor;
  };
  if (values(first).allclose(values(second), 0, 0, true)) return;
  const auto& other = second.from.front();
  throw Error("'", first.from.front().name, "' and '", other.name,
              "' are tied in the model, but differ in '", other.file->path().string(), "'");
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
  const auto dtype = to.scalar_type();
  const auto rounds = [dtype](const auto& part) {
    return dtype != detail::dtype_of(part) && dtype != at::kFloat;
  };
  *origin = {.path = path, .name = from.size() == 1 ? from.front().name : ""};
  // All ranks must export it the same way, so other ranks' parts count too.
  if (std::ranges::any_of(from, rounds)) origin->exact = from;
  for (const auto& piece : detail::pieces_of(from, begin, to.numel())) {
    const auto values = piece.read().to(to.device());
    origin->fingerprint += detail::fingerprint_of(values, piece.place);
    to.narrow(0, piece.place - begin, piece.count).copy_(values);
  }
}

[[noreturn]] void refuse_absent(const std::filesystem::path& path, const detail::NamedSlice& slice,
                                const ImportOptions& options) {
  const auto parts = detail::parts_of(options.parts, slice.name(), slice.shape);
  throw Error("'", path.string(), "' has no tensor '", slice.name(), "'",
              parts.empty() ? "" : ", nor '" + parts.front().name + "' in its place");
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
      for (const auto& name : slice.names) {
        stored.erase(name);
        for (const auto& part : detail::parts_of(options.parts, name, slice.shape))
          stored.erase(options.rename ? options.rename(part.name) : part.name);
      }
      continue;
    }
    const auto before = transfers.size();
    for (const auto& name : slice.names) {
      auto from =
          detail::take_stored(stored, name, slice.values.scalar_type(), slice.shape,
                              detail::parts_of(options.parts, name, slice.shape), options.rename);
      if (from.empty()) continue;
      Transfer transfer{std::move(from), slice.begin, slice.values, slice.origin};
      if (transfers.size() == before) {
        transfers.push_back(std::move(transfer));
      } else {
        check_equal(transfers.back(), transfer);
      }
    }
    if (transfers.size() == before) refuse_absent(path, slice, options);
  }
  for (const auto& [name, tensor] : state.buffers()) {
    if (is_kept(name)) stored.erase(name);
    auto from = detail::take_stored(stored, name, tensor.scalar_type(), tensor.sizes(), {});
    if (!from.empty()) transfers.push_back({std::move(from), 0, tensor});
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
    try {
      transfers = plan_import(state, path, options);
    } catch (const detail::ShapeError& error) {
      const auto config = path / "config.json";
      if (std::error_code absent; !std::filesystem::exists(config, absent)) throw;
      throw Error(error.what(), "; check that the sizes in '", config.string(),
                  "' are those of these weights and of the model");
    }
  });
  state.write("import_weights", [&] {
    const auto paused = state.world().pause_timeout();
    for (const auto& transfer : transfers) {
      if (transfer.origin != nullptr) {
        import_frozen(transfer, std::filesystem::absolute(path));
      } else {
        fill_from_parts(transfer.to, transfer.from, transfer.begin);
      }
    }
  });
}

}  // namespace tandem
