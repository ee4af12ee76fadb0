#include "engine/weight_gradient.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include "engine/engine_state.h"
#include "engine/hooks.h"
#include "tandem/freeze.h"

namespace tandem::detail {

WeightGradient::WeightGradient(const at::Tensor& weight, bool sums) : dtype_(weight.scalar_type()) {
  // torch::autograd::grad and the user's hooks must get the gradient itself.
  const auto* wanted = torch::autograd::get_current_graph_task_exec_info();
  const auto owner = handle_of(weight);
  is_buffer_ = owner && weight.requires_grad() && !is_frozen(weight) &&
               (wanted == nullptr || wanted->empty()) &&
               torch::autograd::impl::hooks(weight).empty();
  if (!is_buffer_) {
    place =
        at::empty(weight.sizes(), weight.options().dtype(sums ? at::toOpMathType(dtype_) : dtype_));
    return;
  }
  auto& unit = *owner.unit();
  auto& parameter = unit.parameter_of(weight);
  owner.driver().check_gradient_is_expected(unit, parameter);
  adds = parameter.written;
  place = unit.gradients().claim(parameter);
}

void add_to_step_loss(Engine& engine, const at::Tensor& loss) {
  engine.state().updater().totals().add(loss, at::zeros_like(loss));
}

}  // namespace tandem::detail
