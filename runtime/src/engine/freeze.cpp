#include "tandem/freeze.h"

#include <cmath>

#include "engine/declaration.h"
#include "engine/module_tree.h"
#include "tandem/error.h"

namespace tandem {
namespace detail {
namespace {

void freeze_parameter(const at::Tensor& parameter, const std::string& what) {
  if (!is_frozen(parameter)) declaration_for("freeze", parameter, what).frozen = true;
  parameter.set_requires_grad(false);
}

}  // namespace
}  // namespace detail

void freeze(const at::Tensor& parameter) { detail::freeze_parameter(parameter, "the tensor"); }

void freeze(const torch::nn::Module& module) {
  NamePatterns all("freeze", {"*"});
  freeze(module, all);
}

void freeze(const torch::nn::Module& module, NamePatterns& patterns, const std::string& prefix) {
  detail::walk_tensors(module, [&](const detail::TensorVisit& member) {
    const auto name = prefix + member.name;
    if (member.shardable && patterns.match(name))
      detail::freeze_parameter(member.tensor, "'" + name + "'");
  });
}

bool is_frozen(const at::Tensor& parameter) {
  const auto* declaration = detail::declaration_of(parameter);
  return declaration != nullptr && declaration->frozen;
}

void declare_adapter(const at::Tensor& weight, const at::Tensor& a, const at::Tensor& b,
                     double scale) {
  auto& declaration = detail::declaration_for("declare_adapter", weight, "the weight");
  if (!a.defined() || !b.defined()) throw Error("[declare_adapter] a or b is undefined");
  if (weight.dim() != 2 || a.dim() != 2 || b.dim() != 2 || a.size(1) != weight.size(1) ||
      b.size(0) != weight.size(0) || b.size(1) != a.size(0)) {
    throw Error("[declare_adapter] the weight, a and b are ", weight.sizes(), ", ", a.sizes(),
                " and ", b.sizes(), "; they must be [out, in], [rank, in] and [out, rank]");
  }
  if (!std::isfinite(scale))
    throw Error("[declare_adapter] the scale is ", scale, "; use a finite number");
  if (declaration.adapter)
    throw Error("[declare_adapter] the weight has an adapter already, and can have only one");
  declaration.adapter = detail::Adapter{a, b, scale};
}

}  // namespace tandem
