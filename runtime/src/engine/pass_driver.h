#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <exception>
#include <functional>
#include <limits>
#include <memory>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "engine/executor.h"
#include "engine/graph.h"
#include "engine/memory_budget.h"
#include "engine/model.h"
#include "engine/pass_event.h"
#include "engine/sharding.h"
#include "schedule/schedule.h"
#include "tandem/engine.h"
#include "world_state.h"

namespace tandem::detail {

/// What the engines of one world know of each other.
struct WorldEngines {
  int made = 0;
  int unattached = 0;
  /// Whether the ranks still share one random stream, though a model has been attached.
  bool needs_random_split = false;
};

/// Drives forward and backward. It knows which phase the engine is in, refuses calls that are out
/// of order, tells the schedule of each call and gate, and has the executor run the operations that
/// the schedule emits.
class PassDriver {
 public:
  /// These three outlive it.
  PassDriver(WorldState& world, Model& model, MemoryBudget& budget);
  ~PassDriver();
  PassDriver(const PassDriver&) = delete;
  PassDriver& operator=(const PassDriver&) = delete;

  /// Makes the schedule and the buffers for the attached model, and gathers its root. All ranks
  /// call it.
  void start(const Sharding& sharding, const EngineOptions& options);
  /// Waits for the communication stream. After an error that could hang, so it then hands the
  /// memory that the stream may be using to the world instead.
  void shut_down();

  WorldState& world() const { return world_; }
  Model& model() const { return model_; }
  MemoryBudget& budget() const { return budget_; }
  Executor& executor() const { return *executor_; }
  bool is_attached() const { return executor_ != nullptr; }
  const ScheduleOptions& schedule_options() const { return schedule_->options(); }
  /// Whether compute reads the shards or compute shards themselves, and no copies in buffers.
  bool binds_shards() const { return schedule_->options().binds_shards(); }

  /// `observer`, which must not throw, sees each event from now on; an empty one turns that off.
  /// Throws if there is one already.
  void observe(std::function<void(const PassEvent&)> observer);
  bool is_observed() const { return observer_ != nullptr; }
  void notify(const PassEvent& event) const {
    if (observer_) observer_(event);
  }

  // Phases.
  /// Throws unless `attach` is yet to come.
  void check_building(const char* call) const;
  /// Throws unless the engine is attached, has not failed, and is in no call, backward or edit.
  void check_idle(const char* call) const;
  /// Whether `check_idle` would pass, so that the caller is the user's program.
  bool is_between_calls() const;
  /// Runs `work`, which must not be left half done: if it throws, all later calls do too.
  void guarded(const std::function<void()>& work);

  // Forward.
  void begin_call(Unit& unit);
  void end_call(const CallSpan& span);
  /// Whether a call of `unit` has issued a collective, which all ranks know alike.
  bool has_communicated(const Unit& unit) const { return communicating_units_.contains(&unit); }
  void set_communicated(const Unit& unit) { communicating_units_.insert(&unit); }
  /// The calls that have made autograd nodes since the weights last changed.
  const std::vector<CallSpan>& call_spans() const { return call_spans_; }

  // Backward.
  /// Once all checks have passed, `loss_gradient` is called for the gradient to start with. All
  /// ranks call it.
  void backward(const at::Tensor& loss, const std::function<at::Tensor()>& loss_gradient);
  void enter_gate(Unit& unit);
  /// Throws unless the parameter is trained and its unit's part of backward is running.
  void check_gradient_is_expected(Unit& unit, const Parameter& parameter) const;
  /// Whether this step has had a backward.
  bool has_gradients() const { return backward_calls_ > 0; }

  // The end of a step.
  /// Completes all reductions, and sets `grad()` of each slice that any rank has used. All ranks
  /// call it.
  void finish_gradients(const char* call);
  bool gradients_finished() const { return gradients_finished_; }
  /// The units that got a gradient in this step.
  std::vector<Unit*> units_with_gradients() const;
  /// Orders compute after all communication.
  void drain();
  /// Follows a drain: passes the chunks of `update` through the device, and returns when the host
  /// has them all back. After an error the world keeps `update` alive, and with it the memory that
  /// transfers may still use. All ranks call it.
  void update_offloaded(const std::shared_ptr<OffloadedUpdate>& update);
  /// Runs `work` as a span of the compute lane, for traces and profilers.
  void record_span(const char* kind, const char* name, const std::function<void()>& work);
  /// Follows the update: clears the gradients, and has forward use the new weights.
  Stalls end_step();

  // Other changes of the weights. All ranks make these calls.
  /// Counts updates, edits and loads.
  std::uint64_t weights_version() const { return weights_version_; }
  /// Runs `change` while nothing else uses the shards. It returns whether any rank wrote to them.
  /// It may write only to those of `units`, which is empty for all.
  void change_weights(const char* call, const std::function<bool()>& change,
                      const std::vector<Unit*>& units = {});
  /// Runs `write`, which fills the slices. If it throws, all later calls do too.
  void write_slices(const char* call, const std::function<void()>& write);
  /// Throws on all ranks if any has a write that only a checksum shows. It waits for the device.
  void check_untracked_writes(const char* call);

 private:
  enum class Phase : std::uint8_t {
    kIdle,
    kCall,
    kBackward,
    kOtherEnginesBackward,  // gradients only pass through this engine's units
    kEdit
  };

  void check_alive(const char* call) const;
  /// Throws if a call of `unit` could compute with weights that are older than the slices.
  void check_weights_for(Unit& unit);
  /// Runs the operations that the schedule has emitted.
  void execute(OffloadedUpdate* update = nullptr);
  void split_random_streams();
  /// Allocates or frees gradient storage for parameters that were unfrozen or frozen.
  void follow_requires_grad();
  void begin_backward(const std::vector<PlannedGate>& gates, Phase phase);
  void end_backward();
  /// Has forward use the shards' present values; with `frozen_too`, also the frozen shards'.
  void publish_weights(bool frozen_too, const std::vector<Unit*>& units = {});

  WorldState& world_;
  WorldEngines& engines_;
  Model& model_;
  MemoryBudget& budget_;
  std::unique_ptr<Schedule> schedule_;
  std::shared_ptr<Executor> executor_;
  std::function<void(const PassEvent&)> observer_;

  std::thread::id thread_ = std::this_thread::get_id();
  int exceptions_at_start_ = std::uncaught_exceptions();
  std::string failure_;
  Phase phase_ = Phase::kIdle;
  const Unit* active_unit_ = nullptr;
  int last_called_ = std::numeric_limits<int>::max();
  std::vector<CallSpan> call_spans_;
  std::set<const Unit*> communicating_units_;
  int backward_calls_ = 0;  // in this step
  bool gradients_finished_ = false;
  std::uint64_t weights_version_ = 0;
};

}  // namespace tandem::detail
