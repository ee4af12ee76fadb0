#include "engine/fp8_weight.h"

#include <ATen/ATen.h>

#include "engine/declaration.h"
#include "engine/hooks.h"
#include "engine/unit.h"

namespace tandem::detail {

Fp8Mark fp8_mark(const at::Tensor& weight) {
  const auto* declaration = declaration_of(weight);
  return declaration != nullptr ? declaration->fp8_mark : Fp8Mark();
}

bool is_held_in_fp8(const at::Tensor& weight) {
  const auto* declaration = declaration_of(weight);
  // Inside an edit it is fp32.
  return declaration != nullptr && declaration->in_fp8 && weight.scalar_type() == at::kBFloat16;
}

// A stored weight's offset is that of its bytes in its binding.
bool are_joined_in_fp8(const at::Tensor& first, const at::Tensor& second) {
  return is_held_in_fp8(first) && is_held_in_fp8(second) &&
         fp8_mark(first).group == fp8_mark(second).group &&
         first.storage().unsafeGetStorageImpl() == second.storage().unsafeGetStorageImpl() &&
         first.storage_offset() + first.numel() == second.storage_offset();
}

Fp8Weight fp8_weight(at::TensorList weights) {
  if (weights.empty() || !is_held_in_fp8(weights.front()))
    throw Error("[fp8] no engine holds this weight in FP8");
  const auto unit = owner_of(weights.front());
  if (!unit) throw Error("[fp8] a weight in FP8 was used after its Engine was destroyed");
  const auto& first = unit->parameter_of(weights.front());
  std::int64_t rows = first.shape[0];
  for (std::size_t i = 1; i < weights.size(); ++i) {
    if (!are_joined_in_fp8(weights[i - 1], weights[i])) {
      throw Error("[fp8] '", first.name(),
                  "' is multiplied as one with weights that do not follow it in FP8; pass them all "
                  "to one allow_fp8 call, in this order");
    }
    rows += weights[i].size(0);
  }
  const auto inputs = first.shape[1];
  const auto& binding = first.frozen ? unit->frozen().binding() : unit->binding();
  const auto bytes = binding.bound_bytes().narrow(0, first.slot.byte_start, rows * inputs);
  return {.values = bytes.view(at::kFloat8_e4m3fn).view({rows, inputs}), .scale = first.fp8_scale};
}

}  // namespace tandem::detail
