#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <mutex>
#include <vector>

// How a gradient's amax gets from the backward node whose kernel made that gradient to the node
// that casts it to FP8. Autograd carries only the gradient, so the amax goes beside it. It counts
// only if the very same tensor arrives, unchanged.
namespace tandem::detail {

/// A base of the nodes that cast their last output's gradient to FP8.
class AmaxReceiver {
 public:
  void receive(const at::Tensor& gradient, at::Tensor amax);
  /// What was received with `gradient`, or undefined. It forgets that either way.
  at::Tensor take(const at::Tensor& gradient);

 private:
  std::mutex mutex_;
  /// Weak, so that the gradient is freed as early as ever, and autograd may add to it in place.
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> gradient_{
      c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>()};
  std::int64_t version_ = 0;
  at::Tensor amax_;
};

/// For the running node's gradient of its first input, which may be that of its last one too.
class AmaxSender {
 public:
  explicit AmaxSender(const at::Tensor& like);

  /// For the kernel to raise. Undefined if no FP8 product waits for this gradient.
  const at::Tensor& amax() const { return amax_; }
  void send(const at::Tensor& gradient) const;

 private:
  std::vector<AmaxReceiver*> receivers_;
  at::Tensor amax_;
};

/// The amax of the running node's `gradient`: the one that was sent, or else by a pass of its own.
at::Tensor gradient_amax(const at::Tensor& gradient);

}  // namespace tandem::detail
