#include "engine/model.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "engine/engine_state.h"
#include "engine/module_tree.h"

namespace tandem::detail {
namespace {

bool lacks_unit(const at::Tensor& parameter) {
  return parameter.requires_grad() && !Unit::owner_of(parameter);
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

}  // namespace

Model::~Model() {
  for (const auto& unit : units_) unit->outlive_engine();
}

std::shared_ptr<Unit> Model::make_unit(std::vector<Parameter> parameters,
                                       const UnitOptions& options) {
  former_memory_.note(parameters);
  return Unit::make(engine_, std::move(parameters), options);
}

std::shared_ptr<Unit> Model::add_unit(torch::nn::Module& module,
                                      std::shared_ptr<torch::nn::Module> husk,
                                      const UnitOptions& options) {
  sharing_.note(module, units_);
  auto parameters = free_parameters(module, engine_.options().compute_dtype);
  // A view of sharded weights has no values to take. `attach` refuses it, by name.
  std::erase_if(parameters, [&](const Parameter& parameter) {
    return std::ranges::any_of(units_, [&](const auto& other) {
      return other->binding().shares_memory_with(parameter.tensor);
    });
  });
  auto unit = make_unit(std::move(parameters), options);
  move_unsharded(module, engine_.device());
  husks_.push_back(std::move(husk));
  return units_.emplace_back(std::move(unit));
}

void Model::attach(torch::nn::Module& model) {
  order_units(model);
  sharing_.note(model, units_);
  sharing_.check(model);
  walk_tensors(model, [&](const Member& member) {
    const auto owner = Unit::owner_of(member.tensor);
    if (owner && !owner->belongs_to(engine_)) {
      throw Error("[attach] '", member.name, "' belongs to another Engine; each has its own model");
    }
    if (!owner && member.shardable && member.owner.unit) {
      throw Error("[attach] '", member.name,
                  "' was registered after its unit was sharded; "
                  "complete a module before engine.shard");
    }
  });

  const auto index = static_cast<int>(scheduled_units().size());
  units_.push_back(make_unit(free_parameters(model, engine_.options().compute_dtype), {}));
  root().identify("the root", index);
  move_unsharded(model, engine_.device());
  sharing_ = {};
  name_tensors(model);
  former_memory_.name(parameters_);
  module_ = model.weak_from_this();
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

void Model::order_units(const torch::nn::Module& model) {
  std::vector<std::shared_ptr<Unit>> ordered;
  int scheduled = 0;
  walk_modules(model, [&](const Visit& visit) {
    if (!visit.is_unit || std::ranges::count(ordered, visit.unit) > 0) return;
    const auto name = visit.prefix.empty() ? visit.module.name()
                                           : visit.prefix.substr(0, visit.prefix.size() - 1);
    if (!visit.unit->belongs_to(engine_)) {
      throw Error("[attach] unit '", name,
                  "' was sharded by another Engine; each has its own model");
    }
    visit.unit->identify(name, visit.unit->parameters().empty() ? -1 : scheduled++);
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
    for (auto& parameter : unit->parameters()) {
      by_tensor[parameter.tensor.unsafeGetTensorImpl()] = &parameter;
    }
  }
  walk_tensors(model, [&](const Member& member) {
    if (!member.shardable) {
      unsharded_.push_back({member.name, member.tensor});
      return;
    }
    auto* parameter = by_tensor.at(member.tensor.unsafeGetTensorImpl());
    if (parameter->names.empty()) parameters_.push_back(parameter);
    parameter->names.push_back(member.name);
  });
  for (const auto& unit : units_) {
    for (const auto& parameter : unit->parameters()) {
      if (!parameter.names.empty()) continue;
      throw Error("[attach] a part of unit '", unit->name(),
                  "' was removed or replaced after it was "
                  "sharded; complete a module before engine.shard");
    }
  }
}

std::vector<std::string> Model::describe() const {
  std::vector<std::string> lines;
  for (const auto& unit : units_) {
    lines.push_back(
        concat("unit '", unit->name(), "'", unit->options().recompute ? " (recomputed)" : ""));
    for (const auto& parameter : unit->parameters()) {
      lines.push_back(concat(parameter.tensor.requires_grad() ? "" : "frozen ", "parameter '",
                             parameter.name(), "' of shape ", at::IntArrayRef(parameter.shape),
                             " in ", parameter.dtype));
    }
  }
  for (const auto& [name, tensor] : unsharded_) {
    lines.push_back(
        concat("buffer '", name, "' of shape ", tensor.sizes(), " in ", tensor.scalar_type()));
  }
  for (const auto* parameter : parameters_) {
    lines.push_back(concat("starting values with hash ", parameter->probe, " in '",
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
