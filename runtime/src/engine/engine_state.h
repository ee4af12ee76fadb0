#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "engine/budget.h"
#include "engine/clipping_check.h"
#include "engine/deterministic_mode.h"
#include "engine/executor.h"
#include "engine/graph.h"
#include "engine/model.h"
#include "engine/optimizers.h"
#include "engine/sharding.h"
#include "engine/step_totals.h"
#include "engine/tensor_uses.h"
#include "schedule/schedule.h"
#include "tandem/engine.h"
#include "world_state.h"

namespace tandem::detail {

/// What an Engine is made of. It checks that calls come in a possible order, tells the schedule of
/// them, and has the executor carry out what follows.
class EngineState {
 public:
  EngineState(std::shared_ptr<WorldState> world, const EngineOptions& options);
  ~EngineState();
  EngineState(const EngineState&) = delete;
  EngineState& operator=(const EngineState&) = delete;

  WorldState& world() const { return *world_; }
  const EngineOptions& options() const { return options_; }
  at::Device device() const { return device_; }
  Model& model() { return model_; }
  Executor& executor() { return *executor_; }
  StepTotals& totals() { return totals_; }
  Budget& budget() { return budget_; }
  const Sharding& sharding() const { return sharding_; }
  bool is_attached() const { return executor_ != nullptr; }
  bool binds_shards() const { return schedule_->options().binds_shards(); }
  /// What the journal calls an operation of this engine.
  std::string label(const std::string& operation) const { return operation + suffix_; }
  /// Counts updates, edits and loads.
  std::uint64_t weights_version() const { return weights_version_; }
  /// The calls since then that made autograd nodes.
  const std::vector<CallSpan>& call_spans() const { return call_spans_; }

  /// Makes `shard`, `attach`, edits and loads leave the model as it is, for the plain run of
  /// `verify`.
  void disable_sharding() { shards_ = false; }
  bool shards() const { return shards_; }

  /// Throws unless `attach` is yet to come.
  void check_building(const char* call) const;
  /// Throws unless the engine is attached, whole, and not in the middle of something.
  void check_idle(const char* call) const;
  /// Runs `work`, which must not be left half done: if it throws, the engine is unusable.
  void guarded(const std::function<void()>& work);

  void attach(torch::nn::Module& model);
  void begin_call(Unit& unit);
  void end_call(const CallSpan& span);
  void backward(const at::Tensor& loss, const at::Tensor& weight);
  void enter_gate(Unit& unit);
  void check_gradient_is_due(Unit& unit, const Parameter& parameter) const;
  void finish_gradients();
  StepStats step(const Optimizers& optimizers);
  /// Throws on all ranks if one has written to the root's buffer. All ranks call it.
  void check_root(const char* call);
  /// Runs `change` while nothing else uses the shards. It says whether any rank wrote to them.
  void change_weights(const char* call, const std::function<bool()>& change);
  /// Throws unless the shards are all there is to the model, as they are between steps.
  void settle(const char* call);
  /// Runs `write`, which fills the shards. If it throws, the engine is unusable.
  void load(const char* call, const std::function<void()>& write);

  // These throw for a use whose result would silently differ from plain libtorch's.
  void check_parameter_use(Unit& unit, const Parameter& parameter, TensorUse use);
  void check_slice_use(const Parameter& parameter, TensorUse use) const;
  /// The program is getting the slices, perhaps to sort them into groups.
  void hand_out_slices() const;

 private:
  enum class Phase : std::uint8_t { kIdle, kCall, kBackward, kOthersBackward, kEdit };

  void check_alive(const char* call) const;
  void check_undisturbed() const;
  /// Throws if a call of `unit` could meet weights that are older than the slices.
  void check_weights_for(Unit& unit);
  void check_no_gradient_is_pending(const Parameter& parameter, TensorUse use) const;
  /// Whether the caller is the program itself, on the engine's thread and outside its calls.
  bool is_between_calls() const;
  void execute();
  void split_random_streams();
  void follow_requires_grad();
  void begin_backward(const std::vector<Unit*>& gates, Phase phase);
  void complete_gradients(const char* call);
  std::vector<at::Tensor> reduced_gradients();
  /// Runs `work` as a span of the compute lane.
  void recorded(const char* kind, const char* name, const std::function<void()>& work);
  void publish_weights();
  /// A flag on the device: whether this rank has a write to weights that no check has refused yet.
  at::Tensor unseen_writes();

  std::shared_ptr<WorldState> world_;
  EngineOptions options_;
  at::Device device_;
  Sharding sharding_;
  Budget budget_;
  std::string suffix_;
  std::thread::id thread_ = std::this_thread::get_id();
  int exceptions_at_start_ = std::uncaught_exceptions();
  bool shards_ = true;

  Model model_;
  std::unique_ptr<Schedule> schedule_;
  std::shared_ptr<Executor> executor_;
  StepTotals totals_;

  Phase phase_ = Phase::kIdle;
  const Unit* active_unit_ = nullptr;
  int backward_calls_ = 0;  // in this step
  int last_called_ = std::numeric_limits<int>::max();
  bool gradients_finished_ = false;
  std::uint64_t weights_version_ = 0;
  std::vector<CallSpan> call_spans_;
  std::optional<ClippingCheck> clipping_check_;
  std::string failure_;
  std::optional<DeterministicMode> deterministic_mode_;
};

}  // namespace tandem::detail
