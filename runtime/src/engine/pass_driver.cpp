#include "engine/pass_driver.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <utility>

#include "engine/options.h"
#include "engine/random_state.h"
#include "engine/slice.h"
#include "failure.h"

namespace tandem::detail {
namespace {

// An engine that only passes gradients on never steps, and would collect spans for ever.
constexpr std::size_t kMostCallSpans = 1 << 16;

}  // namespace

PassDriver::PassDriver(WorldState& world, Model& model, MemoryBudget& budget)
    : world_(world), engines_(world.shared<WorldEngines>()), model_(model), budget_(budget) {
  ++engines_.unattached;
}

PassDriver::~PassDriver() {
  if (!is_attached()) --engines_.unattached;
}

void PassDriver::start(const Sharding& sharding, const EngineOptions& options) {
  world_.create_group(sharding.group);
  world_.create_group(sharding.replicas);
  schedule_ = std::make_unique<Schedule>(
      model_.root().index(), schedule_options_for(options, sharding, model_.casts_weights()));
  executor_ = std::make_shared<Executor>(world_, model_.scheduled_units(), *schedule_,
                                         sharding.group, options, model_.fp8_scales());
  --engines_.unattached;
  model_.check_unmodified();
  follow_requires_grad();
  publish_weights(true);
  budget_.start(model_.units());
  // Another engine's model, yet to be built, must still come out the same on all ranks.
  engines_.needs_random_split = true;
  if (engines_.unattached == 0) split_random_streams();
}

void PassDriver::shut_down() {
  record_shape_queries(false);
  if (!is_attached() || !world_.is_open()) return;
  try {
    if (std::uncaught_exceptions() == exceptions_at_start_ && failure_.empty() &&
        !world_.host().diverged()) {
      world_.backend().drain();
      return;
    }
  } catch (...) {  // NOLINT(bugprone-empty-catch): the world meets the same error when it closes
  }
  world_.retire(executor_);
  for (const auto& unit : model_.units()) world_.retire(unit);
}

void PassDriver::observe(std::function<void(const PassEvent&)> observer) {
  if (observer && observer_)
    throw Error("[Engine] a step of this engine is being measured already; finish that first");
  observer_ = std::move(observer);
}

void PassDriver::check_alive(const char* call) const {
  if (std::this_thread::get_id() != thread_) {
    throw Error("[", call,
                "] called from a second thread; use an Engine and its units only on the "
                "thread that constructed it");
  }
  if (!world_.is_open())
    throw Error("[", call, "] the World has been destroyed; it must outlive the Engine");
  if (!failure_.empty())
    throw Error("[", call, "] the engine stopped at an earlier error: ", failure_);
}

void PassDriver::check_building(const char* call) const {
  check_alive(call);
  if (is_attached()) throw Error("[", call, "] the engine has been attached to its model already");
}

void PassDriver::check_idle(const char* call) const {
  check_alive(call);
  if (!is_attached()) throw Error("[", call, "] call engine.attach(model) first");
  if (phase_ == Phase::kCall) {
    throw Error("[", call, "] called from inside unit '", active_unit_->name(),
                "'; units do not nest");
  }
  if (phase_ != Phase::kIdle) {
    throw Error("[", call, "] called from inside ",
                phase_ == Phase::kEdit ? "engine.edit" : "backward");
  }
}

bool PassDriver::is_between_calls() const {
  return std::this_thread::get_id() == thread_ && is_attached() && failure_.empty() &&
         phase_ == Phase::kIdle;
}

void PassDriver::guarded(const std::function<void()>& work) {
  try {
    work();
  } catch (...) {
    if (failure_.empty()) failure_ = cause_of(std::current_exception());
    throw;
  }
}

void PassDriver::execute(OffloadedUpdate* update) {
  guarded([&] { executor_->run(schedule_->take(), update); });
}

void PassDriver::split_random_streams() {
  if (std::exchange(engines_.needs_random_split, false)) RandomState::split(world_);
}

void PassDriver::follow_requires_grad() {
  for (auto* unit : model_.scheduled_units()) {
    bool changed = !unit->gradients().grad_shard().defined();
    for (auto& parameter : unit->parameters()) {
      const bool wanted = parameter.tensor.requires_grad();
      if (parameter.slice.requires_grad() != parameter.trained && wanted == parameter.trained) {
        throw Error("[backward] requires_grad was set on the slice of '", parameter.name(),
                    "', where it has no effect; set it on the model's own parameter");
      }
      if (wanted == parameter.trained || (has_gradients() && !wanted)) continue;
      if (has_gradients()) {
        throw Error("[backward] '", parameter.name(),
                    "' was unfrozen between two backward calls of one step; do that between steps");
      }
      world_.note(concat(wanted ? "unfreezing " : "freezing ", parameter.name()));
      parameter.slice.set_requires_grad(parameter.trained = wanted);
      changed = true;
    }
    if (!changed) continue;
    unit->gradients().allocate();
    schedule_->set_trained(unit->index(), unit->gradients().trained());
    executor_->allocate_gradient_buffers();
  }
}

void PassDriver::check_weights_for(Unit& unit) {
  const bool evaluates = !at::GradMode::is_enabled();
  unit.check_slices(evaluates);
  if (unit.index() < 0 || unit.index() > std::exchange(last_called_, unit.index())) return;
  // Once in a pass. In inference mode the hooks do not see the root being used.
  model_.root().check_slices(evaluates);
  model_.original_storage().check();
}

void PassDriver::begin_call(Unit& unit) {
  check_idle("forward");
  notify({PassEvent::Kind::kPause});
  if (at::GradMode::is_enabled()) record_shape_queries(false);
  check_weights_for(unit);
  split_random_streams();
  world_.note(unit.labels().call);
  executor_->recorder().set_backward(false);
  if (unit.index() >= 0) schedule_->begin_call(unit.index(), at::GradMode::is_enabled());
  executor_->recorder().set_training(at::GradMode::is_enabled());
  executor_->recorder().set_evaluating(!at::GradMode::is_enabled());
  execute();
  executor_->recorder().set_evaluating(false);
  phase_ = Phase::kCall;
  active_unit_ = &unit;
}

void PassDriver::end_call(const CallSpan& span) {
  phase_ = Phase::kIdle;
  active_unit_ = nullptr;
  if (call_spans_.size() == kMostCallSpans)
    call_spans_.erase(call_spans_.begin(), call_spans_.begin() + (kMostCallSpans / 2));
  if (span.begin < span.end) call_spans_.push_back(span);
  schedule_->end_call();
  execute();
}

void PassDriver::begin_backward(const std::vector<PlannedGate>& gates, Phase phase) {
  std::vector<int> own;
  for (const auto& gate : gates) {
    if (gate.driver == this && gate.unit->index() >= 0) own.push_back(gate.unit->index());
  }
  phase_ = phase;
  executor_->recorder().set_backward(true);
  executor_->recorder().set_training(true);
  schedule_->begin_backward(std::move(own), phase == Phase::kBackward);
  execute();
}

void PassDriver::end_backward() {
  budget_.end_backward();
  schedule_->end_backward();
  execute();
  phase_ = Phase::kIdle;
  active_unit_ = nullptr;
}

void PassDriver::backward(const at::Tensor& loss,
                          const std::function<at::Tensor()>& loss_gradient) {
  check_idle("backward");
  record_shape_queries(false);
  if (gradients_finished_) {
    throw Error(
        "[backward] after finish_gradients, call step first: engine.step(optimizer), not the "
        "optimizer's own");
  }
  const auto gates = plan_backward(loss, *this);
  // The gradient may pass through other engines' units, such as those of a frozen critic.
  std::vector<PassDriver*> drivers = {this};
  for (const auto& gate : gates) {
    if (std::ranges::count(drivers, gate.driver) == 0) drivers.push_back(gate.driver);
  }
  for (const auto* driver : drivers) {
    driver->check_idle("backward");
    driver->model_.check_unmodified();
  }
  follow_requires_grad();

  split_random_streams();
  world_.note(model_.label("engine.backward"));
  ++backward_calls_;
  try {
    notify({PassEvent::Kind::kPause});
    for (auto* driver : drivers)
      driver->begin_backward(gates,
                             driver == this ? Phase::kBackward : Phase::kOtherEnginesBackward);
    const auto gradient = loss_gradient();
    notify({PassEvent::Kind::kBackward});
    backward_on_this_thread(loss, gradient);
    notify({PassEvent::Kind::kBackwardEnd});
    for (auto* driver : drivers) driver->end_backward();
  } catch (...) {
    const auto cause = cause_of(std::current_exception());
    const auto place = active_unit_ != nullptr
                           ? concat("in or after unit '", active_unit_->name(), "'")
                           : "before the first unit";
    const auto message =
        cause.starts_with("[backward]") ? cause : concat("[backward] ", place, ": ", cause);
    for (auto* driver : drivers) driver->failure_ = message;
    std::throw_with_nested(Error(message));
  }
}

void PassDriver::enter_gate(Unit& unit) {
  if (std::this_thread::get_id() != thread_ ||
      (phase_ != Phase::kBackward && phase_ != Phase::kOtherEnginesBackward)) {
    throw Error("[backward] autograd reached unit '", unit.name(),
                "' outside engine.backward. Write engine.backward(loss) for loss.backward(); "
                "torch::autograd::grad cannot pass a unit");
  }
  notify({PassEvent::Kind::kPause});
  world_.note(unit.labels().gate);
  active_unit_ = &unit;
  if (unit.index() >= 0) schedule_->next_gate(unit.index());
  execute();
  notify({PassEvent::Kind::kGate, &unit});
}

void PassDriver::check_gradient_is_expected(Unit& unit, const Parameter& parameter) const {
  if (phase_ != Phase::kBackward) {
    throw Error(
        "[backward] parameter '", parameter.name(),
        "' got a gradient outside its engine's backward. Write engine.backward(loss) for "
        "loss.backward(); and freeze a model while another engine's loss passes through it");
  }
  if (!unit.gradients().is_open() || !parameter.trained) {
    throw Error("[backward] parameter '", parameter.name(),
                "' got a gradient from outside a call of unit '", unit.name(),
                "'. Use it only inside forward, and return what the loss needs");
  }
}

}  // namespace tandem::detail
