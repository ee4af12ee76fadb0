#include "engine/hooks.h"

#include <ATen/core/grad_mode.h>
#include <torch/csrc/autograd/variable.h>

#include <utility>

#include "engine/declaration.h"
#include "engine/pass_driver.h"
#include "engine/tensor_uses.h"
#include "engine/unit.h"

namespace tandem::detail {
namespace {

// Moves a parameter's gradient into the open buffer as soon as autograd has made it.
class GradientHook final : public Declaration {
 public:
  GradientHook(std::weak_ptr<Unit> unit, std::weak_ptr<PassDriver> driver, Parameter& parameter)
      : unit_(std::move(unit)), driver_(std::move(driver)), parameter_(parameter) {
    frozen = parameter.frozen;
    adapter = parameter.adapter;
    experts = parameter.experts;
    joined_rows = parameter.joined_rows;
    is_embedding = parameter.is_embedding;
    fp8_mark = parameter.fp8_mark;
    in_fp8 = parameter.in_fp8;
  }

  UnitHandle handle() const { return {unit_.lock(), driver_}; }

  void operator()(const at::Tensor& tensor) override {
    const at::Tensor gradient = std::exchange(tensor.mutable_grad(), at::Tensor());
    if (!gradient.defined()) return;
    const auto owner = handle();
    if (!owner) throw Error("[backward] a parameter got a gradient after its Engine was destroyed");
    auto& unit = *owner.unit();
    const auto& driver = owner.driver();
    driver.check_gradient_is_expected(unit, parameter_);
    driver.notify({PassEvent::Kind::kGradient, &unit, gradient});
    unit.gradients().add(parameter_, gradient);
  }

 private:
  std::weak_ptr<Unit> unit_;
  std::weak_ptr<PassDriver> driver_;
  Parameter& parameter_;  // of the unit
};

// Between backward and step the gradient is in the engine's buffers, and `grad()` is undefined.
void check_grad_access(const PassDriver& driver, const Parameter& parameter, TensorUse use) {
  if (!driver.has_gradients() || !parameter.trained) return;
  if (use == TensorUse::kMutableGrad) {
    throw Error("[Engine] zero_grad or mutable_grad() was called on '", parameter.name(),
                "' between backward and step, where it cannot reach the gradient. Leave zero_grad "
                "out, since engine.step clears the gradients; to drop a batch, decide before "
                "backward, and pass its loss times 0 with weight 0");
  }
  throw Error("[Engine] grad() was called on '", parameter.name(),
              "', but the engine holds its gradient. Write engine.step(optimizer) for "
              "optimizer.step(), and set EngineOptions::max_grad_norm in place of clip_grad_norm_. "
              "A Trainer steps by itself, and clips to --clip. "
              "To read gradients, call engine.finish_gradients(), and then grad() on "
              "engine.parameters()");
}

void check_parameter_use(const PassDriver& driver, Unit& unit, const Parameter& parameter,
                         TensorUse use) {
  if (use == TensorUse::kAccumulation || !driver.is_between_calls()) return;
  if (use != TensorUse::kOperand) {
    check_grad_access(driver, parameter, use);
  } else if (&unit == &driver.model().root()) {
    unit.check_slices(!at::GradMode::is_enabled());
  }
}

void check_slice_use(const PassDriver& driver, const Parameter& parameter, TensorUse use) {
  if (use == TensorUse::kOperand || driver.gradients_finished()) return;
  if (use == TensorUse::kAccumulation) throw_loss_on_slices();
  if (driver.is_between_calls()) check_grad_access(driver, parameter, use);
}

}  // namespace

void install_hooks(const std::shared_ptr<Unit>& unit, const std::weak_ptr<PassDriver>& driver) {
  const std::weak_ptr<Unit> weak_unit = unit;
  for (auto* each : unit->all_parameters()) {
    // A live driver implies a live model, which owns the unit and so `parameter`.
    auto& parameter = *each;
    observe_uses(parameter.tensor, [weak_unit, driver, &parameter](TensorUse use) {
      if (const auto live = driver.lock())
        check_parameter_use(*live, *weak_unit.lock(), parameter, use);
    });
    torch::autograd::impl::set_post_acc_grad_hooks(
        parameter.tensor, std::make_unique<GradientHook>(weak_unit, driver, parameter));
    if (parameter.frozen) continue;
    observe_uses(parameter.slice, [driver, &parameter](TensorUse use) {
      if (const auto live = driver.lock()) check_slice_use(*live, parameter, use);
    });
  }
}

UnitHandle handle_of(const at::Tensor& tensor) {
  const auto* ours = dynamic_cast<const GradientHook*>(declaration_of(tensor));
  return ours != nullptr ? ours->handle() : UnitHandle();
}

void throw_loss_on_slices() {
  throw Error(
      "[backward] the loss depends on engine.parameters(), which are one rank's slices and get no "
      "gradient that way. Compute a penalty from the module's own weights in forward, and return "
      "it; or call penalty.backward() on its own, between engine.finish_gradients() and the step");
}

}  // namespace tandem::detail
