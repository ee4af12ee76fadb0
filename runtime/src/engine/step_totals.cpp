#include "engine/step_totals.h"

#include <ATen/ATen.h>

#include <utility>

#include "device/device.h"
#include "device/inline_collective.h"
#include "engine/unit.h"
#include "kernels/table.h"

namespace tandem::detail {
namespace {

// A weight that is safe to divide by.
at::Tensor or_one(const at::Tensor& weight) { return weight.masked_fill(weight <= 0, 1); }

}  // namespace

StepTotals::StepTotals(WorldState& world, const EngineOptions& options)
    : world_(world), options_(options) {
  const auto on_device = at::device(tensor_device(world));
  loss_ = at::zeros({}, on_device.dtype(at::kDouble));
  weight_ = at::zeros_like(loss_);
  state_.loss_scale =
      at::full({}, options.compute_dtype == at::kHalf ? options.initial_loss_scale : 1.0,
               on_device.dtype(at::kFloat));
  state_.steps_at_scale = at::zeros({}, on_device.dtype(at::kInt));
  for (auto& memory : pinned_) memory = world.backend().allocate_pinned(sizeof(StepResult));
}

at::Tensor StepTotals::loss_gradient(const at::Tensor& loss) const {
  return state_.loss_scale.to(loss.options(), false, true).reshape(loss.sizes());
}

void StepTotals::add(const at::Tensor& loss, const at::Tensor& weight) {
  loss_.add_(loss.detach().reshape({}));
  weight_.add_(weight.detach().reshape({}));
}

void StepTotals::sum_over_ranks(const at::Tensor& values, const char* operation) {
  inline_collective(world_, operation, [&](Communicator& communicator) {
    communicator.all_reduce(values.data_ptr(), values.numel(), DType::kFloat64, Reduction::kSum);
  });
}

at::Tensor StepTotals::take_normaliser() {
  const auto weight = weight_.clone();
  sum_over_ranks(weight, "the sum of the weights");
  normalised_ = true;
  return (or_one(weight) * state_.loss_scale).to(at::kFloat);
}

at::Tensor StepTotals::squared_norm(std::vector<at::Tensor> gradients) const {
  std::erase_if(gradients, [](const at::Tensor& gradient) { return gradient.numel() == 0; });
  if (gradients.empty()) return at::zeros_like(loss_);
  return kernels::table_for(gradients[0]).squared_norm(gradients);
}

StepTotals::Decision StepTotals::decide(const std::vector<at::Tensor>& gradients,
                                        const at::Tensor& untracked_write) {
  const auto as_double = [](const at::Tensor& tensor) { return tensor.to(at::kDouble); };
  const auto sums =
      at::stack({squared_norm(gradients), loss_, weight_, as_double(untracked_write)});
  sum_over_ranks(sums, "the gradient norm");
  loss_.zero_();
  weight_.zero_();

  const auto weight = sums[2];
  const auto scale = as_double(state_.loss_scale);
  auto divisor = std::exchange(normalised_, false) ? at::ones_like(weight) : or_one(weight) * scale;
  const auto norm = sums[0].sqrt() / divisor;
  if (options_.max_grad_norm > 0) {
    divisor = divisor * ((norm + 1e-6) / options_.max_grad_norm).clamp_min(1);
  }
  const auto not_finite = sums.isfinite().all().logical_not();
  const auto empty = weight <= 0;
  const auto written = sums[3] > 0;
  if (options_.compute_dtype == at::kHalf) {
    at::_amp_update_scale_(state_.loss_scale, state_.steps_at_scale, not_finite.to(at::kFloat), 2,
                           0.5, options_.loss_scale_interval);
  }
  const auto result = at::stack({sums[1] / or_one(weight), weight, norm, scale,
                                 as_double(not_finite), as_double(empty), as_double(written)});
  return {.divisor = divisor.to(at::kFloat),
          .record = copy_to_host(result, (not_finite | empty | written).to(at::kFloat))};
}

std::shared_ptr<StepRecord> StepTotals::copy_to_host(const at::Tensor& result, at::Tensor skip) {
  // `check_finished_step` has read the record that used this memory two steps ago.
  const auto& pinned = pinned_[steps_++ % pinned_.size()];
  const Stream stream = compute_stream(world_);
  world_.backend().copy(pinned.get(), result.const_data_ptr(), sizeof(StepResult), stream);
  auto copied = world_.backend().make_event();
  copied->record(stream);
  return unchecked_.emplace_back(
      std::make_shared<StepRecord>(std::move(skip), pinned, std::move(copied)));
}

void StepTotals::check_finished_step() {
  if (unchecked_.size() > (world_.device_kind() == DeviceKind::kCuda ? 1U : 0U))
    check_oldest_step();
}

void StepTotals::check_all_steps() {
  while (!unchecked_.empty()) check_oldest_step();
}

void StepTotals::check_oldest_step() {
  const StepResult result = unchecked_.front()->result();
  unchecked_.erase(unchecked_.begin());
  if (result.untracked_write != 0) throw_untracked_write();
  state_.history.add(result);
  state_.skipped_in_a_row = result.skipped() ? state_.skipped_in_a_row + 1 : 0;
  if (state_.skipped_in_a_row <= options_.max_skipped_steps) return;
  throw Error("[step] ", state_.skipped_in_a_row, " steps in a row were skipped, the last because ",
              result.not_finite != 0 ? "the loss or a gradient was not finite"
                                     : "the weights of its losses added up to 0",
              "; max_skipped_steps is ", options_.max_skipped_steps,
              ". If the run has diverged, go back to its last healthy checkpoint with --rollback");
}

}  // namespace tandem::detail
