#include "engine/module_tree.h"

#include <torch/nn/modules/embedding.h>

#include <numeric>
#include <unordered_map>

#include "engine/declaration.h"
#include "engine/hooks.h"
#include "engine/unit.h"
#include "io/divisors.h"
#include "tandem/expert_weights.h"

namespace tandem::detail {
namespace {

void walk_subtree(const torch::nn::Module& module, const std::string& prefix,
                  const std::shared_ptr<Unit>& outer,
                  const std::function<void(const ModuleVisit&)>& visit) {
  const auto* sharded = dynamic_cast<const UnitModule*>(&module);
  const bool is_unit = sharded != nullptr && sharded->tandem_unit;
  const ModuleVisit here{module, prefix, is_unit ? sharded->tandem_unit.unit() : outer, is_unit};
  visit(here);
  for (const auto& child : module.named_children()) {
    walk_subtree(*child.value(), prefix + child.key() + ".", here.unit, visit);
  }
}

void check_trainable(const TensorVisit& member) {
  const auto& tensor = member.tensor;
  const auto refuse = [&](const auto&... reason) {
    throw Error("[Engine] parameter '", member.name, "' of ", member.owner.module.name(), " ",
                reason...);
  };
  if (tensor.is_complex() || tensor.scalar_type() == at::kDouble) {
    refuse("is ", tensor.scalar_type(), ", but master weights are fp32; make it fp32");
  }
  if (tensor.layout() != at::kStrided || tensor.is_meta())
    refuse("is not a dense tensor with values");
  if (!tensor.is_leaf()) {
    refuse("is computed from another tensor; register that one, and compute this in forward");
  }
}

}  // namespace

void walk_modules(const torch::nn::Module& module,
                  const std::function<void(const ModuleVisit&)>& visit) {
  walk_subtree(module, "", nullptr, visit);
}

void walk_tensors(const torch::nn::Module& module,
                  const std::function<void(const TensorVisit&)>& visit) {
  walk_modules(module, [&](const ModuleVisit& owner) {
    for (const auto& item : owner.module.named_parameters(false)) {
      visit({owner, owner.prefix + item.key(), *item,
             item->is_floating_point() || item->is_complex()});
    }
    for (const auto& item : owner.module.named_buffers(false)) {
      visit({owner, owner.prefix + item.key(), *item, false});
    }
  });
}

std::vector<Parameter> unowned_parameters(const torch::nn::Module& module,
                                          at::ScalarType compute_dtype) {
  std::vector<Parameter> parameters;
  std::unordered_map<const void*, std::size_t> places;
  walk_tensors(module, [&](const TensorVisit& member) {
    if (!member.shardable || owner_of(member.tensor)) return;
    check_trainable(member);
    const auto [place, is_new] =
        places.emplace(member.tensor.unsafeGetTensorImpl(), parameters.size());
    if (is_new) parameters.push_back({.tensor = member.tensor, .dtype = compute_dtype});
    auto& parameter = parameters[place->second];
    if (const auto* declaration = declaration_of(member.tensor)) {
      if (declaration->frozen && member.tensor.requires_grad()) throw_unfrozen(member.name);
      parameter.frozen = declaration->frozen;
      parameter.adapter = declaration->adapter;
      parameter.experts = declaration->experts;
      parameter.joined_rows = declaration->joined_rows;
      parameter.is_embedding |= declaration->is_embedding;
      if (!declaration->experts) parameter.fp8_mark = declaration->fp8_mark;
    }
    parameter.is_embedding |= member.owner.module.as<torch::nn::Embedding>() != nullptr ||
                              member.owner.module.as<torch::nn::EmbeddingBag>() != nullptr;
    // Normalisation kernels want parameters in the dtype of the running statistics.
    if (member.owner.module.named_buffers(false).contains("running_mean"))
      parameter.dtype = at::kFloat;
  });
  return parameters;
}

void check_expert_counts(const char* call, const torch::nn::Module& module,
                         const Sharding& sharding) {
  const int expert_size = sharding.expert_group.size;
  std::int64_t common = sharding.group.size;
  std::string misfit;
  walk_tensors(module, [&](const TensorVisit& member) {
    if (!member.shardable || !holds_experts(member.tensor) || owner_of(member.tensor)) return;
    if (member.tensor.dim() == 0)
      throw Error("[", call, "] '", member.name,
                  "' has lost the dimension that counts its experts");
    const auto count = member.tensor.size(0);
    common = std::gcd(common, count);
    if (count % expert_size != 0 && misfit.empty())
      misfit = concat(count, " experts of '", member.name, "'");
  });
  if (misfit.empty()) return;
  throw Error("[", call, "] expert_size ", expert_size, " does not divide the ", misfit, "; use ",
              divisors_text(common));
}

void move_unsharded(const torch::nn::Module& module, at::Device device) {
  walk_tensors(module, [&](const TensorVisit& member) {
    if (!member.shardable && member.tensor.device() != device) {
      member.tensor.set_data(member.tensor.detach().to(device));
    }
  });
}

}  // namespace tandem::detail
