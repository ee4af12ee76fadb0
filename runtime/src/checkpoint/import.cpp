#include <ATen/ATen.h>

#include <algorithm>
#include <map>

#include "checkpoint/safetensors.h"
#include "engine/engine_state.h"
#include "tandem/weights.h"

namespace tandem {
namespace {

using detail::StoredTensor;

/// Elements of a stored tensor, from `begin` on, and the tensor that they fill.
struct Transfer {
  StoredTensor from;
  at::ScalarType dtype;
  std::int64_t begin;
  at::Tensor to;
};

Transfer plan(const std::string& name, const StoredTensor& stored, at::IntArrayRef shape,
              std::int64_t begin, const at::Tensor& to) {
  static const std::map<std::string, at::ScalarType> kTypes = {
      {"F64", at::kDouble}, {"F32", at::kFloat}, {"F16", at::kHalf},  {"BF16", at::kBFloat16},
      {"I64", at::kLong},   {"I32", at::kInt},   {"I16", at::kShort}, {"I8", at::kChar},
      {"U8", at::kByte},    {"BOOL", at::kBool}};
  const auto where =
      detail::concat("[import_weights] '", name, "' in '", stored.file->path().string(), "'");
  if (shape != stored.shape) {
    throw Error(where, " has shape ", at::IntArrayRef(stored.shape), ", but the model's is ",
                shape);
  }
  const auto type = kTypes.find(stored.dtype);
  if (type == kTypes.end() || c10::isFloatingType(type->second) != to.is_floating_point()) {
    throw Error(where, " is ", stored.dtype, ", which cannot be loaded into ", to.scalar_type());
  }
  return {stored, type->second, begin, to};
}

void carry_out(const Transfer& transfer) {
  const auto values = at::empty(transfer.to.sizes(), transfer.dtype);
  transfer.from.file->read(transfer.from.offset + (transfer.begin * values.element_size()),
                           values.data_ptr(), static_cast<std::int64_t>(values.nbytes()));
  transfer.to.copy_(values);
}

}  // namespace

void import_weights(Engine& engine, const std::filesystem::path& path,
                    const ImportOptions& options) {
  auto& state = engine.state();
  if (!state.shards()) return;
  state.check_idle("import_weights");
  auto stored = detail::open_safetensors(path);
  if (options.ignore)
    std::erase_if(stored, [&](const auto& entry) { return options.ignore(entry.first); });

  std::vector<Transfer> transfers;
  for (const auto* parameter : state.model().parameters()) {
    const auto name = std::ranges::find_if(parameter->names,
                                           [&](const auto& each) { return stored.contains(each); });
    if (name == parameter->names.end()) {
      throw Error("[import_weights] '", path.string(), "' has no tensor '", parameter->name(), "'");
    }
    transfers.push_back(
        plan(*name, stored.at(*name), parameter->shape, parameter->slot.begin, parameter->slice));
    for (const auto& each : parameter->names) stored.erase(each);
  }
  for (const auto& [name, tensor] : state.model().unsharded()) {
    if (const auto entry = stored.extract(name))
      transfers.push_back(plan(name, entry.mapped(), tensor.sizes(), 0, tensor));
  }
  if (!stored.empty()) {
    throw Error("[import_weights] '", path.string(), "' has a tensor '", stored.begin()->first,
                "' that the model lacks");
  }

  state.change_weights("import_weights", [&] {
    std::ranges::for_each(transfers, carry_out);
    return true;
  });
}

}  // namespace tandem
