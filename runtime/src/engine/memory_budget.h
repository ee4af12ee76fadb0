#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <unordered_map>
#include <vector>

#include "world_state.h"

namespace tandem::detail {

class Unit;

/// Chooses the units to recompute, so that a step fits into a number of bytes. The first step
/// recomputes all units, which takes the least memory. Each call's graph is then freed right after
/// its forward, and the memory that this frees is what the call would cost without recomputation.
class MemoryBudget {
 public:
  /// `bytes` is 0 for no budget.
  MemoryBudget(WorldState& world, std::int64_t bytes);
  ~MemoryBudget();
  MemoryBudget(const MemoryBudget&) = delete;
  MemoryBudget& operator=(const MemoryBudget&) = delete;

  /// Follows the building of the model, whose root is the last of `units`. Throws if another engine
  /// of this process has a budget.
  void start(const std::vector<std::shared_ptr<Unit>>& units);
  bool is_set() const { return bytes_ > 0; }
  /// Whether this rank needs a call of `unit` with these inputs to be recomputed.
  bool recomputes(const Unit& unit, const std::vector<at::Tensor>& inputs);
  /// The same for that call after its forward, by the rows that routing has brought it. If it need
  /// not be, it takes its excess over the first step's from what the budget has left.
  bool recomputes_for_routing(const Unit& unit);
  /// Calls' graphs have been freed.
  void end_backward() { excess_bytes_ = 0; }
  /// Whether calls of `unit` that are no larger than those of the first step are recomputed.
  bool has_chosen(const Unit& unit) const;
  /// Runs `free_graph`, which frees a recomputed call's graph, and measures what that frees.
  /// Destroy the result, which may be null, when the call's backward begins.
  std::shared_ptr<void> measure_call(const Unit& unit, const std::vector<at::Tensor*>& outputs,
                                     const std::function<void()>& free_graph);
  /// Runs the optimizers' `update`. After the first that is not skipped, all ranks choose together,
  /// or throw because nothing fits. `was_skipped` may wait for the device.
  void measure_update(const std::function<void()>& update,
                      const std::function<bool()>& was_skipped);

 private:
  struct Measurement;
  struct Choice {
    bool recomputes = true;
    std::int64_t measured_input_bytes = 0;
    std::int64_t measured_routed_rows = 0;
    std::int64_t measured_saved_bytes = 0;
  };

  void choose(const Measurement& measurement);

  WorldState& world_;
  std::int64_t bytes_;
  /// What the chosen peak leaves of `bytes_`, and what live calls have taken of that.
  std::int64_t spare_bytes_ = 0;
  std::int64_t excess_bytes_ = 0;
  std::int64_t routed_before_call_ = 0;
  std::vector<const Unit*> units_;
  std::shared_ptr<Measurement> measurement_;
  std::unordered_map<const Unit*, Choice> choices_;
};

}  // namespace tandem::detail
