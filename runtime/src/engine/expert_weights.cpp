#include "tandem/expert_weights.h"

#include "engine/declaration.h"
#include "engine/hooks.h"
#include "engine/pass_driver.h"
#include "tandem/error.h"

namespace tandem {

void mark_experts(const at::Tensor& weight) {
  if (holds_experts(weight)) return;
  auto& declaration = detail::declaration_for("mark_experts", weight, "the weight");
  if (weight.dim() == 0 || weight.size(0) == 0) {
    throw Error("[mark_experts] the weight has shape ", weight.sizes(),
                "; stack one or more experts along dimension 0");
  }
  declaration.experts = true;
}

bool holds_experts(const at::Tensor& weight) {
  const auto* declaration = detail::declaration_of(weight);
  return declaration != nullptr && declaration->experts;
}

std::optional<ProcessGroup> expert_group(const at::Tensor& weight) {
  if (!holds_experts(weight)) return std::nullopt;
  const auto owner = detail::handle_of(weight);
  if (!owner || weight.sizes() == owner.unit()->parameter_of(weight).shape) return std::nullopt;
  const auto& group = owner.driver().model().expert_group();
  if (!group) throw Error("[expert_group] call engine.attach(model) first");
  return group;
}

}  // namespace tandem
