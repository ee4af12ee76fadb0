#include "engine/engine_state.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <regex>
#include <utility>

#include "device/device.h"
#include "engine/random_state.h"
#include "engine/slice.h"
#include "failure.h"
#include "tandem/log.h"

namespace tandem::detail {
namespace {

// On the calling thread, autograd runs nodes strictly in the reverse of their creation.
void backward_on_this_thread(const at::Tensor& loss, const at::Tensor& seed) {
  auto& state = c10::AutogradState::get_tls_state();
  const bool threaded = state.get_multithreading_enabled();
  const auto restore = c10::make_scope_exit([&] { state.set_multithreading_enabled(threaded); });
  state.set_multithreading_enabled(false);
  loss.backward(seed);
  at::autocast::clear_cache();
}

// An engine that never steps, but passes gradients on, would collect them for ever.
constexpr std::size_t kMostCallSpans = 1 << 16;

// NCCL has chosen its algorithms with the world, so it is too late to set this here.
void warn_of_unordered_sums(const WorldState& world) {
  if (world.device_kind() != DeviceKind::kCuda || world.size() == 1 || world.rank() != 0) return;
  // It lists the algorithms to use, or after a caret those to leave out.
  const char* setting = std::getenv("NCCL_ALGO");
  const std::string list = setting != nullptr ? setting : "^";
  const auto allows = [&](const char* name) {
    return std::regex_search(list, std::regex(concat("\\b", name, "\\b"), std::regex::icase)) !=
           list.starts_with('^');
  };
  if (!allows("NVLS") && !allows("NVLSTree")) return;
  log::warning(
      "[Engine] deterministic is set, but NCCL may sum in an NVLink switch, in no fixed order; "
      "start the job with NCCL_ALGO=^NVLS,NVLSTree");
}

}  // namespace

EngineState::EngineState(std::shared_ptr<WorldState> world, const EngineOptions& options)
    : world_(std::move(world)),
      options_(options),
      device_(tensor_device(*world_)),
      sharding_(world_->rank(), world_->size(), options.shard_size),
      budget_(*this, options.memory_budget),
      model_(*this),
      totals_(*world_, options) {
  if (options.deterministic) {
    deterministic_mode_.emplace();
    warn_of_unordered_sums(*world_);
  }
  ++world_->engines().unattached;
  if (const int number = ++world_->engines().made; number > 1)
    suffix_ = concat(" (engine ", number, ")");
}

EngineState::~EngineState() {
  record_shape_questions(false);
  if (!executor_) --world_->engines().unattached;
  if (!executor_ || !world_->is_open()) return;
  try {
    if (std::uncaught_exceptions() == exceptions_at_start_ && failure_.empty() &&
        !world_->host().diverged()) {
      world_->backend().drain();
      return;
    }
  } catch (...) {  // NOLINT(bugprone-empty-catch): the world meets the same error when it closes
  }
  world_->retire(executor_);
  for (const auto& unit : model_.units()) world_->retire(unit);
}

void EngineState::check_alive(const char* call) const {
  if (std::this_thread::get_id() != thread_) {
    throw Error("[", call,
                "] called from a second thread; use an Engine and its units only on the "
                "thread that constructed it");
  }
  if (!world_->is_open())
    throw Error("[", call, "] the World has been destroyed; it must outlive the Engine");
  if (!failure_.empty())
    throw Error("[", call, "] the engine stopped at an earlier error: ", failure_);
}

void EngineState::check_building(const char* call) const {
  check_alive(call);
  if (is_attached()) throw Error("[", call, "] the engine has been attached to its model already");
}

void EngineState::check_idle(const char* call) const {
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

void EngineState::guarded(const std::function<void()>& work) {
  try {
    work();
  } catch (...) {
    if (failure_.empty()) failure_ = cause_of(std::current_exception());
    throw;
  }
}

void EngineState::execute() {
  guarded([&] { executor_->run(schedule_->take()); });
}

void EngineState::attach(torch::nn::Module& model) {
  check_building("attach");
  guarded([&] {
    model_.attach(model);
    auto description = model_.describe();
    description.insert(
        description.begin(),
        {concat("compute_dtype ", options_.compute_dtype),
         concat("max_grad_norm ", options_.max_grad_norm),
         concat("max_skipped_steps ", options_.max_skipped_steps),
         concat("initial_loss_scale ", options_.initial_loss_scale),
         concat("loss_scale_interval ", options_.loss_scale_interval),
         concat("weight_buffers ", options_.weight_buffers),
         concat("shard_size ", sharding_.group.size),
         concat("reduce_dtype ", options_.reduce_dtype), concat("overlap ", options_.overlap),
         concat("memory_budget ", options_.memory_budget),
         concat("register_buffers ", options_.register_buffers),
         concat("share_buffers ", options_.share_buffers),
         concat("deterministic ", options_.deterministic)});
    world_->host().require_same("attach", description);

    const bool alone = sharding_.group.size == 1;
    if (sharding_.is_replicated()) {
      world_->backend().drain();  // NCCL splits only a communicator that is idle
      world_->host().wait_in("forming groups", [&] {
        if (!alone) world_->backend().communicator().form(sharding_.group);
        world_->backend().communicator().form(sharding_.replicas);
      });
    }
    const bool packs = options_.reduce_dtype != at::kFloat && !alone;
    schedule_ = std::make_unique<Schedule>(
        model_.root().index(), ScheduleOptions{.casts = options_.compute_dtype != at::kFloat,
                                               .weight_buffers = options_.weight_buffers,
                                               .packs = packs,
                                               .replicated = sharding_.is_replicated(),
                                               .overlaps = options_.overlap,
                                               .in_place = options_.register_buffers,
                                               .alone = alone});
    executor_ = std::make_shared<Executor>(*world_, model_.scheduled_units(), *schedule_, sharding_,
                                           options_);
    --world_->engines().unattached;
    check_undisturbed();
    follow_requires_grad();
    publish_weights();
    budget_.attached();
    // Another engine's model, yet to be built, must still come out the same on all ranks.
    world_->engines().owe_random_split = true;
    if (world_->engines().unattached == 0) split_random_streams();
  });
}

void EngineState::split_random_streams() {
  if (std::exchange(world_->engines().owe_random_split, false)) RandomState::split(*world_);
}

void EngineState::follow_requires_grad() {
  for (auto* unit : model_.scheduled_units()) {
    bool changed = !unit->gradients().home().defined();
    for (auto& parameter : unit->parameters()) {
      const bool wanted = parameter.tensor.requires_grad();
      if (parameter.slice.requires_grad() != parameter.trained && wanted == parameter.trained) {
        throw Error("[backward] requires_grad was set on the slice of '", parameter.name(),
                    "', where it has no effect; set it on the model's own parameter");
      }
      if (wanted == parameter.trained || (backward_calls_ > 0 && !wanted)) continue;
      if (backward_calls_ > 0) {
        throw Error("[backward] '", parameter.name(),
                    "' was unfrozen between two backward calls of "
                    "one step; do that between steps");
      }
      world_->note(concat(wanted ? "unfreezing " : "freezing ", parameter.name()));
      parameter.slice.set_requires_grad(parameter.trained = wanted);
      changed = true;
    }
    if (!changed) continue;
    unit->gradients().allocate();
    schedule_->set_trained(unit->index(), unit->gradients().trained());
    executor_->allocate_gradient_buffers();
  }
}

void EngineState::begin_call(Unit& unit) {
  check_idle("forward");
  if (at::GradMode::is_enabled()) record_shape_questions(false);
  check_weights_for(unit);
  split_random_streams();
  world_->note(unit.labels().call);
  executor_->recorder().set_backward(false);
  if (unit.index() >= 0) schedule_->begin_call(unit.index(), at::GradMode::is_enabled());
  executor_->recorder().set_evaluating(!at::GradMode::is_enabled());
  execute();
  executor_->recorder().set_evaluating(false);
  phase_ = Phase::kCall;
  active_unit_ = &unit;
}

void EngineState::end_call(const CallSpan& span) {
  phase_ = Phase::kIdle;
  active_unit_ = nullptr;
  if (call_spans_.size() == kMostCallSpans)
    call_spans_.erase(call_spans_.begin(), call_spans_.begin() + (kMostCallSpans / 2));
  if (span.begin < span.end) call_spans_.push_back(span);
  schedule_->end_call();
  execute();
}

void EngineState::begin_backward(const std::vector<Unit*>& gates, Phase phase) {
  std::vector<int> own;
  for (const auto* unit : gates) {
    if (unit->belongs_to(*this) && unit->index() >= 0) own.push_back(unit->index());
  }
  phase_ = phase;
  executor_->recorder().set_backward(true);
  schedule_->begin_backward(std::move(own), phase == Phase::kBackward);
  execute();
}

void EngineState::backward(const at::Tensor& loss, const at::Tensor& weight) {
  check_idle("backward");
  record_shape_questions(false);
  if (gradients_finished_) {
    throw Error(
        "[backward] after finish_gradients, call step first: engine.step(optimizer), not the "
        "optimizer's own");
  }
  const auto gates = plan_backward(loss, *this);
  // The gradient may pass through other engines' units, such as those of a frozen critic.
  std::vector<EngineState*> engines = {this};
  for (const auto* unit : gates) {
    if (std::ranges::count(engines, &unit->engine()) == 0) engines.push_back(&unit->engine());
  }
  for (auto* engine : engines) {
    engine->check_idle("backward");
    engine->check_undisturbed();
  }
  follow_requires_grad();

  split_random_streams();
  world_->note(label("engine.backward"));
  ++backward_calls_;
  try {
    for (auto* engine : engines) {
      engine->begin_backward(gates, engine == this ? Phase::kBackward : Phase::kOthersBackward);
    }
    totals_.add(loss, weight);
    backward_on_this_thread(loss, totals_.seed(loss));
    for (auto* engine : engines) {
      engine->schedule_->end_backward();
      engine->execute();
      engine->phase_ = Phase::kIdle;
      engine->active_unit_ = nullptr;
    }
  } catch (...) {
    const auto cause = cause_of(std::current_exception());
    const auto place = active_unit_ != nullptr
                           ? concat("in or after unit '", active_unit_->name(), "'")
                           : "before the first unit";
    const auto message =
        cause.starts_with("[backward]") ? cause : concat("[backward] ", place, ": ", cause);
    for (auto* engine : engines) engine->failure_ = message;
    std::throw_with_nested(Error(message));
  }
}

void EngineState::enter_gate(Unit& unit) {
  if (std::this_thread::get_id() != thread_ ||
      (phase_ != Phase::kBackward && phase_ != Phase::kOthersBackward)) {
    throw Error(
        "[backward] autograd reached unit '", unit.name(),
        "' outside engine.backward. Write "
        "engine.backward(loss) for loss.backward(); torch::autograd::grad cannot pass a unit");
  }
  world_->note(unit.labels().gate);
  active_unit_ = &unit;
  if (unit.index() >= 0) schedule_->next_gate(unit.index());
  execute();
}

void EngineState::check_gradient_is_due(Unit& unit, const Parameter& parameter) const {
  if (phase_ != Phase::kBackward) {
    throw Error("[backward] parameter '", parameter.name(),
                "' got a gradient outside its engine's "
                "backward. Write engine.backward(loss) for loss.backward(); and freeze a model "
                "while another engine's loss passes through it");
  }
  if (!unit.gradients().is_open() || !parameter.trained) {
    throw Error("[backward] parameter '", parameter.name(),
                "' got a gradient from outside a call "
                "of unit '",
                unit.name(), "'. Use it only inside forward, and return what the loss needs");
  }
}

}  // namespace tandem::detail
