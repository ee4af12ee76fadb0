#include "tandem/lora.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <memory>
#include <set>
#include <utility>

#include "engine/declaration.h"
#include "engine/hooks.h"
#include "engine/module_tree.h"
#include "hash.h"
#include "nn/adapters.h"
#include "nn/lora_targets.h"
#include "tandem/error.h"
#include "tandem/freeze.h"
#include "tandem/name_patterns.h"

namespace tandem::nn {
namespace {

using torch::nn::Module;

/// "lora_A" or "lora_B".
class AdapterMatrix final : public Module {
 public:
  explicit AdapterMatrix(const at::Tensor& values) : Module("AdapterMatrix") {
    register_parameter("weight", values);
  }
};

bool is_adapter_matrix(const Module& module) { return module.as<AdapterMatrix>() != nullptr; }

const detail::Adapter* adapter_of(const at::Tensor& weight) {
  const auto* declaration = detail::declaration_of(weight);
  return declaration != nullptr && declaration->adapter ? &*declaration->adapter : nullptr;
}

/// Undefined unless it is a layer that applies an adapter.
Affine affine_of(const Module& module) {
  if (const auto* layer = module.as<LinearImpl>()) return {layer->weight, layer->bias};
  if (const auto* layer = module.as<LinearWeights>()) return {layer->weight, layer->bias};
  return {};
}

double checked_scale(const LoraOptions& options) {
  if (options.rank < 1) throw Error("[add_lora] the rank is ", options.rank, "; use 1 or more");
  const auto rank = static_cast<double>(options.rank);
  const double alpha = options.alpha.value_or(2 * rank);
  if (!(alpha > 0) || std::isinf(alpha))
    throw Error("[add_lora] alpha is ", alpha, "; use a positive number, such as twice the rank");
  return alpha / rank;
}

struct Target {
  std::string name;
  Module* module;
  at::Tensor weight;
};

/// The layers that `patterns` choose, each once. Only those that hold a matrix are tried, so that
/// the name of a block stands for its linear layers, and not for its norms.
std::vector<Target> find_targets(Module& root, const std::string& root_name,
                                 NamePatterns& patterns) {
  std::vector<Target> layers = {{root_name, &root}};
  for (const auto& each : root.named_modules(root_name, /*include_self=*/false))
    layers.push_back({each.key(), each.value().get()});
  std::multimap<const void*, const Target*> holders;
  for (const auto& layer : layers) {
    for (const auto& tensor : layer.module->parameters(/*recurse=*/false))
      holders.emplace(tensor.unsafeGetTensorImpl(), &layer);
  }

  std::vector<Target> targets;
  std::set<const Module*> seen;
  for (const auto& [name, module, unset] : layers) {
    const bool has_matrix = std::ranges::any_of(module->parameters(/*recurse=*/false),
                                                [](const at::Tensor& x) { return x.dim() >= 2; });
    if (!has_matrix || is_adapter_matrix(*module) || !patterns.match(name)) continue;
    const auto weight = affine_of(*module).weight;
    if (!weight.defined()) {
      throw Error("[add_lora] the targets match '", name, "', a ", module->name(),
                  ", which would ignore an adapter. Only tandem::nn::Linear and LinearWeights "
                  "apply one; use those, or narrow the targets");
    }
    for (auto [each, end] = holders.equal_range(weight.unsafeGetTensorImpl()); each != end;
         ++each) {
      if (each->second->module == module) continue;
      throw Error("[add_lora] the targets match '", name, "', whose weight is tied to that of '",
                  each->second->name, "', so its adapter could not be merged; narrow the targets");
    }
    if (seen.insert(module).second) targets.push_back({name, module, weight});
  }
  return targets;
}

void check_can_adapt(const Target& target, std::int64_t rank, double scale) {
  if (const auto* known = adapter_of(target.weight)) {
    if (known->a.size(0) == rank && known->scale == scale) return;
    throw Error("[add_lora] '", target.name, "' has an adapter of rank ", known->a.size(0),
                " and scale ", known->scale, " already, and cannot get one of ", rank, " and ",
                scale, "; pass the same options to every call");
  }
  if (detail::owner_of(target.weight)) {
    throw Error("[add_lora] '", target.name, "' has been sharded without an adapter; call ",
                "add_lora_to_unit before engine.shard, and add_lora before engine.attach");
  }
}

// peft draws A as a linear layer's weight is drawn, which is uniform within 1 / sqrt(inputs).
Affine new_adapter(const Target& target, const LoraOptions& options, double scale) {
  const auto& weight = target.weight;
  const auto seed = detail::combine(options.seed, detail::hash_bytes(target.name));
  const double bound = 1 / std::sqrt(std::max<double>(1, static_cast<double>(weight.size(1))));
  const auto a = at::empty({options.rank, weight.size(1)}, at::kFloat)
                     .uniform_(-bound, bound, at::detail::createCPUGenerator(seed));
  return {.weight = weight,
          .lora_a = a.to(weight.device(), weight.scalar_type()),
          .lora_b = at::zeros({weight.size(0), options.rank}, weight.options()),
          .lora_scale = scale};
}

void adapt(Module& root, const std::string& name, const LoraOptions& options, bool is_whole) {
  const double scale = checked_scale(options);
  NamePatterns patterns("[add_lora] the LoRA target",
                        options.targets.empty()
                            ? std::vector<std::string>{detail::kDefaultLoraTarget}
                            : options.targets);
  const auto targets = find_targets(root, name, patterns);
  if (is_whole) patterns.check_all_matched();
  for (const auto& target : targets) check_can_adapt(target, options.rank, scale);
  std::vector<at::Tensor> base;
  detail::walk_tensors(root, [&](const detail::TensorVisit& each) {
    if (!each.shardable || is_adapter_matrix(each.owner.module) || is_frozen(each.tensor)) return;
    if (detail::owner_of(each.tensor)) {
      throw Error("[add_lora] '", each.name, "' has been sharded, so it cannot be frozen; call ",
                  "add_lora_to_unit for every unit before engine.shard, and add_lora before ",
                  "engine.attach");
    }
    base.push_back(each.tensor);
  });

  for (const auto& parameter : base) freeze(parameter);
  for (const auto& target : targets) {
    if (adapter_of(target.weight) == nullptr)
      detail::register_adapter(*target.module, new_adapter(target, options, scale));
  }
}

}  // namespace

void add_lora(Module& model, const LoraOptions& options) { adapt(model, "", options, true); }

void add_lora_to_unit(Module& part, const std::string& name, const LoraOptions& options) {
  adapt(part, name, options, false);
}

Affine with_adapter(Affine layer) {
  if (!layer.weight.defined() || layer.lora_a.defined() || layer.lora_b.defined()) return layer;
  if (const auto* adapter = adapter_of(layer.weight)) {
    layer.lora_a = adapter->a;
    layer.lora_b = adapter->b;
    layer.lora_scale = adapter->scale;
  } else if (layer.weight.is_view() && adapter_of(at::Tensor(layer.weight._base())) != nullptr) {
    throw Error("[add_lora] a layer got a view, ", layer.weight.sizes(),
                ", of a weight that has an ",
                "adapter, which it would ignore; pass the whole weight, and cut the result");
  }
  return layer;
}

std::vector<AdaptedLayer> adapted_layers(const Module& model) {
  std::vector<AdaptedLayer> layers;
  std::set<const Module*> seen;
  detail::walk_modules(model, [&](const detail::ModuleVisit& each) {
    const auto layer = with_adapter(affine_of(each.module));
    if (!layer.lora_a.defined() || !seen.insert(&each.module).second) return;
    layers.push_back({each.prefix.substr(0, each.prefix.rfind('.')), layer});
  });
  return layers;
}

LinearWeights::LinearWeights(const at::Tensor& matrix, const at::Tensor& offsets)
    : Module("tandem::nn::LinearWeights") {
  if (!matrix.defined() || matrix.dim() != 2)
    throw Error("[LinearWeights] the weight must be a matrix of [outputs, inputs]");
  weight = register_parameter("weight", matrix);
  if (offsets.defined()) bias = register_parameter("bias", offsets);
}

}  // namespace tandem::nn

void tandem::detail::register_adapter(torch::nn::Module& module, const nn::Affine& layer) {
  module.register_module("lora_A", std::make_shared<nn::AdapterMatrix>(layer.lora_a));
  module.register_module("lora_B", std::make_shared<nn::AdapterMatrix>(layer.lora_b));
  declare_adapter(layer.weight, layer.lora_a, layer.lora_b, layer.lora_scale);
}
