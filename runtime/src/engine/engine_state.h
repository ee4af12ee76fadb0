#pragma once

#include <memory>
#include <optional>

#include "engine/deterministic_mode.h"
#include "engine/memory_budget.h"
#include "engine/model.h"
#include "engine/pass_driver.h"
#include "engine/sharding.h"
#include "engine/updater.h"
#include "tandem/engine.h"
#include "world_state.h"

namespace tandem::detail {

/// Owns an Engine's parts and connects them. The updater uses the pass driver, which uses the model
/// and the memory budget, and no part knows this class.
///
/// Checkpoints see an engine only through state_dict.h, and the fast layers through
/// weight_gradient.h and fp8_weight.h.
class EngineState {
 public:
  EngineState(std::shared_ptr<WorldState> world, const EngineOptions& options);
  ~EngineState() { passes_->shut_down(); }
  EngineState(const EngineState&) = delete;
  EngineState& operator=(const EngineState&) = delete;

  WorldState& world() const { return *world_; }
  const EngineOptions& options() const { return options_; }
  Model& model() { return model_; }
  PassDriver& passes() { return *passes_; }
  Updater& updater() { return updater_; }

  /// Makes `shard`, `attach`, edits and loads do nothing, for the unsharded run of `verify`.
  void disable_sharding() { is_sharding_enabled_ = false; }
  bool is_sharding_enabled() const { return is_sharding_enabled_; }

  UnitHandle add_unit(torch::nn::Module& module, std::shared_ptr<torch::nn::Module> moved_from,
                      const UnitOptions& options);
  /// All ranks call it.
  void attach(torch::nn::Module& model);

 private:
  void form_expert_groups();

  std::shared_ptr<WorldState> world_;
  EngineOptions options_;
  Sharding sharding_;
  bool is_sharding_enabled_ = true;
  MemoryBudget budget_;
  Model model_;
  /// Modules, gates and hooks may outlive the engine, so they hold weak pointers to this.
  std::shared_ptr<PassDriver> passes_;
  Updater updater_;
  std::optional<DeterministicMode> deterministic_mode_;
};

}  // namespace tandem::detail
