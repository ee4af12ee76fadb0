#pragma once

#include <memory>
#include <utility>

namespace at {
class Tensor;
}

namespace tandem {
namespace detail {
class StepRecord;
}

/// What a step did, the same on all ranks. Reading is local; on a GPU it waits for the step.
class StepStats {
 public:
  explicit StepStats(std::shared_ptr<detail::StepRecord> record) : record_(std::move(record)) {}

  /// The sum of the losses divided by `weight`.
  double loss() const;
  /// The sum of the weights, over all ranks and `backward` calls.
  double weight() const;
  /// The norm of the whole gradient, before clipping.
  double grad_norm() const;
  /// Whether nothing was updated, because a value was not finite or the weight was 0.
  bool skipped() const;
  /// The same as an fp32 scalar on the engine's device, 1 or 0. Unlike the rest, it does not wait.
  at::Tensor skipped_on_device() const;
  /// The factor that this step's losses were scaled by; 1 unless the compute dtype is fp16.
  double loss_scale() const;
  /// How long this rank's compute has waited for communication or slower ranks since the previous
  /// step. Calls without gradients do not count. Unlike the rest, it differs by rank.
  double exposed_communication_seconds() const;

 private:
  std::shared_ptr<detail::StepRecord> record_;
};

}  // namespace tandem
