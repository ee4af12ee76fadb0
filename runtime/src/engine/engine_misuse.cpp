// The part of EngineState that refuses what plain libtorch would do behind the engine's back.
#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <utility>

#include "engine/engine_state.h"
#include "engine/slice.h"

namespace tandem::detail {

void EngineState::check_undisturbed() const {
  model_.former_memory().check();
  for (const auto& unit : model_.units()) {
    unit->check_parameters();
    unit->check_slices(false);
  }
}

void EngineState::check_weights_for(Unit& unit) {
  const bool evaluates = !at::GradMode::is_enabled();
  unit.check_slices(evaluates);
  if (unit.index() < 0 || unit.index() > std::exchange(last_called_, unit.index())) return;
  // Once in a pass, for inference mode, where `check_use` hears nothing of the root.
  model_.root().check_slices(evaluates);
  model_.former_memory().check();
}

bool EngineState::is_between_calls() const {
  return std::this_thread::get_id() == thread_ && is_attached() && failure_.empty() &&
         phase_ == Phase::kIdle;
}

void EngineState::hand_out_slices() const {
  if (is_between_calls()) record_shape_questions(true);
}

void EngineState::check_parameter_use(Unit& unit, const Parameter& parameter, TensorUse use) {
  if (use == TensorUse::kAccumulation || !is_between_calls()) return;
  if (use != TensorUse::kOperand) {
    check_no_gradient_is_pending(parameter, use);
  } else if (&unit == &model_.root()) {
    unit.check_slices(!at::GradMode::is_enabled());
  }
}

void EngineState::check_slice_use(const Parameter& parameter, TensorUse use) const {
  if (use == TensorUse::kOperand || gradients_finished_) return;
  if (use == TensorUse::kAccumulation) refuse_loss_on_slices();
  if (is_between_calls()) check_no_gradient_is_pending(parameter, use);
}

void EngineState::check_no_gradient_is_pending(const Parameter& parameter, TensorUse use) const {
  if (backward_calls_ == 0 || !parameter.trained) return;
  if (use == TensorUse::kMutableGrad) {
    throw Error("[Engine] zero_grad or mutable_grad() was called on '", parameter.name(),
                "' between backward and step, where it cannot reach the gradient. Leave zero_grad "
                "out, since engine.step clears the gradients; to drop a batch, decide before "
                "backward, and pass its loss times 0 with weight 0");
  }
  throw Error("[Engine] grad() was called on '", parameter.name(),
              "', but the engine holds its gradient. Write engine.step(optimizer) for "
              "optimizer.step(), and set EngineOptions::max_grad_norm in place of clip_grad_norm_. "
              "To read gradients, call engine.finish_gradients(), and then grad() on "
              "engine.parameters()");
}

void EngineState::check_root(const char* call) {
  std::uint8_t disturbed = unseen_writes().item<bool>() ? 1 : 0;
  world_->host().merge_flags(label(call), {&disturbed, 1});
  if (disturbed != 0) refuse_disturbed_root();
}

// The root is always present, so a write through data() meets no refusal and leaves no version.
at::Tensor EngineState::unseen_writes() {
  auto any = at::zeros({}, at::dtype(at::kBool).device(device_));
  if (const auto root = model_.root().binding().changed(); root.defined()) any |= root;
  for (const auto& unit : model_.units()) {
    if (unit->unread_writes().defined()) any |= unit->unread_writes();
  }
  return any;
}

}  // namespace tandem::detail
