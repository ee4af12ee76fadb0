#include "engine/model.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "device/host_memory.h"
#include "engine/fp8_choice.h"
#include "engine/hooks.h"
#include "engine/module_tree.h"

namespace tandem::detail {
namespace {

bool lacks_unit(const at::Tensor& parameter) {
  return parameter.requires_grad() && !owner_of(parameter);
}

// It runs in every step, so it does not build the paths that `named_parameters()` would.
bool any_lacks_unit(const torch::nn::Module& module) {
  for (const auto& item : module.named_parameters(false)) {
    if (lacks_unit(*item)) return true;
  }
  for (const auto& child : module.children()) {
    if (any_lacks_unit(*child)) return true;
  }
  return false;
}

std::string describe_fp8(const Parameter& parameter) {
  if (!parameter.in_fp8) return "";
  return concat(", held in FP8 with the scale at ", parameter.fp8_scale.storage_offset());
}

}  // namespace

std::shared_ptr<Unit> Model::make_unit(std::vector<Parameter> parameters,
                                       const UnitOptions& options) {
  original_storage_.add(parameters);
  return std::make_shared<Unit>(std::move(parameters), spec_, options);
}

std::shared_ptr<Unit> Model::add_unit(torch::nn::Module& module,
                                      std::shared_ptr<torch::nn::Module> moved_from,
                                      const UnitOptions& options) {
  sharing_.add(module, units_);
  auto parameters = unowned_parameters(module, spec_.compute_dtype);
  // A view of weights that are already sharded cannot be read. `attach` refuses it by name.
  std::erase_if(parameters, [&](const Parameter& parameter) {
    return std::ranges::any_of(
        units_, [&](const auto& other) { return other->shares_memory_with(parameter.tensor); });
  });
  if (spec_.fp8) choose_fp8(parameters, spec_.fp8_min_width, fp8_layers_);
  auto unit = make_unit(std::move(parameters), options);
  move_unsharded(module, device());
  moved_from_.push_back(std::move(moved_from));
  return units_.emplace_back(std::move(unit));
}

void Model::attach(torch::nn::Module& model) {
  order_units(model);
  sharing_.add(model, units_);
  sharing_.check(model);
  walk_tensors(model, [&](const TensorVisit& member) {
    const auto owner = owner_of(member.tensor);
    if (owner && !contains(*owner)) {
      throw Error("[attach] '", member.name, "' belongs to another Engine; each has its own model");
    }
    if (!owner && member.shardable && member.owner.unit) {
      throw Error("[attach] '", member.name,
                  "' was registered after its unit was sharded; "
                  "complete a module before engine.shard");
    }
  });

  check_expert_counts("attach", model, sharding());
  const auto index = static_cast<int>(scheduled_units().size());
  units_.push_back(make_unit(unowned_parameters(model, spec_.compute_dtype), {}));
  root().set_name("the root", index, label_suffix_);
  move_unsharded(model, device());
  sharing_ = {};
  name_tensors(model);
  name_adapters();
  fp8_scales_ = Fp8Scales(units_, false, label("the scales of FP8 weights"));
  frozen_fp8_scales_ = Fp8Scales(units_, true, label("the scales of frozen FP8 weights"));
  original_storage_.set_names(all_parameters());
  module_ = model.weak_from_this();
}

bool Model::casts_weights() const {
  return (!has_compute_shards() && spec_.compute_dtype != spec_.state_dtype) ||
         std::ranges::any_of(units_, [](const auto& unit) { return unit->needs_cast(); });
}

void Model::check_complete() const {
  const auto module = module_.lock();
  if (!module || !any_lacks_unit(*module)) return;
  for (const auto& item : module->named_parameters()) {
    if (!lacks_unit(*item)) continue;
    throw Error("[step] parameter '", item.key(),
                "' was added after attach, and would never be trained; complete the model first");
  }
}

void Model::check_unmodified() const {
  original_storage_.check();
  for (const auto& unit : units_) {
    unit->check_parameters();
    unit->check_slices(false);
  }
}

// The root is always bound, so a write to it through data() throws nothing and changes no version.
at::Tensor Model::untracked_write_flag() const {
  auto any = at::zeros({}, at::dtype(at::kBool).device(device()));
  if (const auto changed = root().bound_weights_changed(); changed.defined()) any |= changed;
  for (const auto& unit : units_) {
    if (unit->pending_write_flag().defined()) any |= unit->pending_write_flag();
    if (unit->host_slices_changed()) any.fill_(true);
  }
  return any;
}

void Model::wait_for_readers() const {
  if (spec_.offloads()) spec_.host->wait_for_readers();
}

void Model::allow_slice_writes() {
  wait_for_readers();
  for (const auto& unit : units_) unit->allow_slice_writes();
}

bool Model::contains(const Unit& unit) const {
  return std::ranges::any_of(units_, [&](const auto& each) { return each.get() == &unit; });
}

void Model::order_units(const torch::nn::Module& model) {
  std::vector<std::shared_ptr<Unit>> ordered;
  int scheduled = 0;
  walk_modules(model, [&](const ModuleVisit& visit) {
    if (!visit.is_unit || std::ranges::count(ordered, visit.unit) > 0) return;
    const auto name = visit.prefix.empty() ? visit.module.name()
                                           : visit.prefix.substr(0, visit.prefix.size() - 1);
    if (!contains(*visit.unit)) {
      throw Error("[attach] unit '", name,
                  "' was sharded by another Engine; each has its own model");
    }
    visit.unit->set_name(name, visit.unit->all_parameters().empty() ? -1 : scheduled++,
                         label_suffix_);
    ordered.push_back(visit.unit);
  });
  for (std::size_t i = 0; i < units_.size(); ++i) {
    if (std::ranges::count(ordered, units_[i]) > 0) continue;
    throw Error("[attach] the module of call number ", i + 1,
                " of engine.shard is not in the model. "
                "Register what shard returns: register_module(name, engine.shard(module))");
  }
  units_ = std::move(ordered);
}

void Model::name_tensors(const torch::nn::Module& model) {
  std::unordered_map<const void*, Parameter*> by_tensor;
  for (const auto& unit : units_) {
    for (auto* parameter : unit->all_parameters()) {
      by_tensor[parameter->tensor.unsafeGetTensorImpl()] = parameter;
      parameter->in_unit = unit != units_.back();
    }
  }
  walk_tensors(model, [&](const TensorVisit& member) {
    if (!member.shardable) {
      unsharded_.push_back({member.name, member.tensor});
      return;
    }
    auto* parameter = by_tensor.at(member.tensor.unsafeGetTensorImpl());
    if (parameter->names.empty()) {
      (parameter->frozen ? frozen_parameters_ : parameters_).push_back(parameter);
      parameter->key = kernels::key_of(member.name);
    }
    parameter->names.push_back(member.name);
  });
  for (const auto& unit : units_) {
    for (const auto* parameter : unit->all_parameters()) {
      if (!parameter->names.empty()) continue;
      throw Error("[attach] a part of unit '", unit->name(),
                  "' was removed or replaced after it was "
                  "sharded; complete a module before engine.shard");
    }
  }
}

void Model::name_adapters() {
  const auto all = all_parameters();
  for (const auto* weight : all) {
    const auto& adapter = weight->adapter;
    if (!adapter) continue;
    const auto name_of = [&](const at::Tensor& tensor) {
      const auto found = std::ranges::find_if(
          all, [&](const Parameter* each) { return each->tensor.is_same(tensor); });
      if (found == all.end()) {
        throw Error("[attach] the adapter of '", weight->name(),
                    "' is not in the model; register both its matrices as parameters");
      }
      if (weight->experts || (*found)->experts) {
        throw Error(
            "[attach] '", weight->name(),
            "' has an adapter, but it or the adapter is marked as experts; an adapter is for "
            "one matrix, so remove the mark or the adapter");
      }
      if ((*found)->names.size() < weight->names.size()) {
        throw Error("[attach] '", weight->names[0], "' and '", weight->names[1],
                    "' are tied, but only one has an adapter, which no export could merge; give it "
                    "none, or untie them");
      }
      return (*found)->name();
    };
    adapters_.push_back({weight->name(), name_of(adapter->a), name_of(adapter->b), adapter->scale});
  }
}

std::vector<Parameter*> Model::all_parameters() const {
  auto all = parameters_;
  all.insert(all.end(), frozen_parameters_.begin(), frozen_parameters_.end());
  return all;
}

std::vector<std::string> Model::describe() const {
  std::vector<std::string> lines;
  for (const auto& unit : units_) {
    lines.push_back(
        concat("unit '", unit->name(), "'", unit->options().recompute ? " (recomputed)" : ""));
    for (const auto* parameter : unit->all_parameters()) {
      lines.push_back(
          concat(parameter->tensor.requires_grad() ? "" : "frozen ", "parameter '",
                 parameter->name(), "' of shape ", at::IntArrayRef(parameter->shape), " in ",
                 parameter->dtype, parameter->frozen ? ", by tandem::freeze" : "",
                 parameter->experts ? ", marked as experts" : "", describe_fp8(*parameter)));
    }
  }
  for (const auto& adapter : adapters_)
    lines.push_back(concat("an adapter of '", adapter.weight, "' with scale ", adapter.scale));
  for (const auto& [name, tensor] : unsharded_) {
    lines.push_back(
        concat("buffer '", name, "' of shape ", tensor.sizes(), " in ", tensor.scalar_type()));
  }
  for (const auto* parameter : all_parameters()) {
    lines.push_back(concat("starting values with hash ", parameter->initial_hash, " in '",
                           parameter->name(), "' (initialise it from the same seed on all ranks)"));
  }
  return lines;
}

std::vector<Unit*> Model::scheduled_units() const {
  std::vector<Unit*> scheduled;
  for (const auto& unit : units_) {
    if (unit->index() >= 0) scheduled.push_back(unit.get());
  }
  return scheduled;
}

}  // namespace tandem::detail
