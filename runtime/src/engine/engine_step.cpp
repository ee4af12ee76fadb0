// The part of EngineState that turns gradients into new weights, and makes those current.
#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include <limits>

#include "engine/engine_state.h"
#include "engine/slice.h"
#include "kernels/choice.h"

namespace tandem::detail {

void EngineState::recorded(const char* kind, const char* name, const std::function<void()>& work) {
  executor_->recorder().begin(kind, name, executor_->compute());
  work();
  executor_->recorder().end(executor_->compute());
}

void EngineState::complete_gradients(const char* call) {
  std::vector<std::uint8_t> used;
  for (const auto* parameter : model_.parameters()) used.push_back(parameter->used ? 1 : 0);
  used.push_back(kernels::has_unshared_faults() ? 1 : 0);
  // The root's reduction travels while the hosts compare notes.
  schedule_->reduce_root();
  execute();
  const auto compare = [&] { world_->host().merge_flags(label(call), used); };
  if (world_->size() > 1) {
    recorded("wait", "for the other ranks", compare);
  } else {
    compare();
  }
  if (used.back() != 0) kernels::share_faults(*world_);
  used.pop_back();
  gradients_finished_ = true;
  schedule_->drain();
  schedule_->sum_replicas();
  execute();
  for (std::size_t i = 0; i < used.size(); ++i) {
    auto& parameter = *model_.parameters()[i];
    parameter.slice.mutable_grad() =
        used[i] != 0 ? parameter.slice_gradient.detach() : at::Tensor();
  }
}

std::vector<at::Tensor> EngineState::reduced_gradients() {
  std::vector<at::Tensor> gradients;
  for (auto* unit : model_.scheduled_units()) {
    if (schedule_->has_gradient(unit->index())) gradients.push_back(unit->gradients().home());
  }
  return gradients;
}

void EngineState::finish_gradients() {
  check_idle("finish_gradients");
  if (gradients_finished_) return;
  guarded([&] {
    const at::NoGradGuard no_grad;
    complete_gradients("engine.finish_gradients");
    totals_.normalise(reduced_gradients());
    if (sharding_.group.size > 1) clipping_check_.emplace(reduced_gradients());
  });
}

StepStats EngineState::step(const Optimizers& optimizers) {
  check_idle("step");
  record_shape_questions(false);
  check_optimizers(optimizers, model_);
  auto settings = describe_rates(optimizers);
  settings.push_back(clipping_check_ ? clipping_check_->conclude() : ClippingCheck::kUnscaled);
  clipping_check_.reset();
  check_undisturbed();
  model_.check_complete();
  std::shared_ptr<StepRecord> record;
  guarded([&] {
    const at::NoGradGuard no_grad;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    if (!gradients_finished_) complete_gradients("engine.step");
    world_->host().require_same(label("engine.step"), settings);
    schedule_->drain();  // of evaluations since finish_gradients
    execute();
    const auto update = [&] {
      // Each element counts once in the norm.
      const auto decision = totals_.decide(
          sharding_.is_first_replica ? reduced_gradients() : Tensors(), unseen_writes());
      record = decision.record;
      for (const auto& unit : model_.units()) unit->open_slices();
      run_optimizers(optimizers, decision);
    };
    recorded("update", "update",
             [&] { budget_.measure_update(update, [&] { return record->figures().skipped(); }); });

    for (auto* parameter : model_.parameters()) {
      parameter->used = false;
      parameter->slice.mutable_grad().reset();
    }
    gradients_finished_ = false;
    backward_calls_ = 0;
    schedule_->end_step();
    model_.former_memory().expire(FormerMemory::kTrained);
    publish_weights();
    record->set_stalls(executor_->recorder().end_step(executor_->compute()));
    totals_.judge();
  });
  return StepStats(std::move(record));
}

void EngineState::change_weights(const char* call, const std::function<bool()>& change) {
  check_idle(call);
  check_undisturbed();
  check_root(call);  // like any host exchange, it first proves that all ranks are here
  schedule_->drain();
  execute();
  const at::NoGradGuard no_grad;
  phase_ = Phase::kEdit;
  const auto leave = c10::make_scope_exit([this] { phase_ = Phase::kIdle; });
  if (!change()) return;
  model_.former_memory().expire(FormerMemory::kAll);
  publish_weights();
}

void EngineState::settle(const char* call) {
  check_idle(call);
  if (backward_calls_ > 0) {
    throw Error("[", call,
                "] called between backward and step, with gradients that no checkpoint "
                "holds; call it after engine.step");
  }
  check_undisturbed();
  check_root(call);
  guarded([&] { totals_.judge_all(); });
}

void EngineState::load(const char* call, const std::function<void()>& write) {
  change_weights(call, [&] {
    for (const auto& unit : model_.units()) unit->open_slices();
    guarded([&] {
      write();
      check_undisturbed();
    });
    return true;
  });
}

void EngineState::publish_weights() {
  ++weights_version_;
  last_called_ = std::numeric_limits<int>::max();
  call_spans_.clear();
  at::autocast::clear_cache();
  for (const auto& unit : model_.units()) unit->weights_changed();
  schedule_->weights_changed();
  execute();
}

}  // namespace tandem::detail
