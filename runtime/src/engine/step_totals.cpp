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
  loss_scale_ = at::full({}, options.compute_dtype == at::kHalf ? options.initial_loss_scale : 1.0,
                         on_device.dtype(at::kFloat));
  steps_at_scale_ = at::zeros({}, on_device.dtype(at::kInt));
  for (auto& memory : pinned_) memory = world.backend().allocate_pinned(sizeof(StepFigures));
}

at::Tensor StepTotals::seed(const at::Tensor& loss) const {
  return loss_scale_.to(loss.options(), false, true).reshape(loss.sizes());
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

void StepTotals::normalise(const std::vector<at::Tensor>& gradients) {
  const auto weight = weight_.clone();
  sum_over_ranks(weight, "the sum of the weights");
  const auto divisor = (or_one(weight) * loss_scale_).to(at::kFloat);
  for (const auto& gradient : gradients) gradient.div_(divisor);
  normalised_ = true;
}

at::Tensor StepTotals::squared_norm(std::vector<at::Tensor> gradients) const {
  std::erase_if(gradients, [](const at::Tensor& gradient) { return gradient.numel() == 0; });
  if (gradients.empty()) return at::zeros_like(loss_);
  return kernels::table_for(gradients[0]).squared_norm(gradients);
}

StepTotals::Decision StepTotals::decide(const std::vector<at::Tensor>& gradients,
                                        const at::Tensor& root_disturbed) {
  const auto as_double = [](const at::Tensor& tensor) { return tensor.to(at::kDouble); };
  const auto sums = at::stack({squared_norm(gradients), loss_, weight_, as_double(root_disturbed)});
  sum_over_ranks(sums, "the gradient norm");
  loss_.zero_();
  weight_.zero_();

  const auto weight = sums[2];
  const auto scale = as_double(loss_scale_);
  auto divisor = std::exchange(normalised_, false) ? at::ones_like(weight) : or_one(weight) * scale;
  const auto norm = sums[0].sqrt() / divisor;
  if (options_.max_grad_norm > 0) {
    divisor = divisor * ((norm + 1e-6) / options_.max_grad_norm).clamp_min(1);
  }
  const auto not_finite = sums.isfinite().all().logical_not();
  const auto empty = weight <= 0;
  const auto disturbed = sums[3] > 0;
  if (options_.compute_dtype == at::kHalf) {
    at::_amp_update_scale_(loss_scale_, steps_at_scale_, not_finite.to(at::kFloat), 2, 0.5,
                           options_.loss_scale_interval);
  }
  const auto figures = at::stack({sums[1] / or_one(weight), weight, norm, scale,
                                  as_double(not_finite), as_double(empty), as_double(disturbed)});
  return {.divisor = divisor.to(at::kFloat),
          .skip = (not_finite | empty | disturbed).to(at::kFloat),
          .record = send_to_host(figures)};
}

std::shared_ptr<StepRecord> StepTotals::send_to_host(const at::Tensor& figures) {
  // `judge` has read the record that used this memory two steps ago.
  const auto& pinned = pinned_[steps_++ % pinned_.size()];
  const Stream stream = compute_stream(world_);
  world_.backend().copy(pinned.get(), figures.const_data_ptr(), sizeof(StepFigures), stream);
  auto arrival = world_.backend().make_event();
  arrival->record(stream);
  return unjudged_.emplace_back(std::make_shared<StepRecord>(pinned, std::move(arrival)));
}

void StepTotals::judge() {
  if (unjudged_.size() > (world_.device_kind() == DeviceKind::kCuda ? 1U : 0U)) judge_oldest();
}

void StepTotals::judge_all() {
  while (!unjudged_.empty()) judge_oldest();
}

void StepTotals::judge_oldest() {
  const StepFigures figures = unjudged_.front()->figures();
  unjudged_.erase(unjudged_.begin());
  if (figures.root_disturbed != 0) refuse_disturbed_root();
  history_.add(figures);
  skipped_in_a_row_ = figures.skipped() ? skipped_in_a_row_ + 1 : 0;
  if (skipped_in_a_row_ <= options_.max_skipped_steps) return;
  throw Error("[step] ", skipped_in_a_row_, " steps in a row were skipped, the last because ",
              figures.not_finite != 0 ? "the loss or a gradient was not finite"
                                      : "the weights of its losses added up to 0",
              "; max_skipped_steps is ", options_.max_skipped_steps);
}

}  // namespace tandem::detail
