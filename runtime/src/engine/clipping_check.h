#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace tandem::detail {

/// Finds gradients that are scaled by one rank's norm, as `clip_grad_norm_` on the slices
/// does. Their values cannot show that: each rank's norm may be under the limit while the whole
/// one is over it. So this observes the thread's operators while it lives, and looks for a norm of
/// the gradients and then a scaling of them, with none of Tandem's collectives in between.
class ClippingCheck {
 public:
  struct State;

  explicit ClippingCheck(const std::vector<at::Tensor>& gradients);
  ~ClippingCheck();
  ClippingCheck(const ClippingCheck&) = delete;
  ClippingCheck& operator=(const ClippingCheck&) = delete;

  /// Throws if that has happened with a tensor as the factor. A plain number may have been summed
  /// by the program's own MPI calls, so for that it returns a line that must be the same on all
  /// ranks.
  std::string finish() const;
  static constexpr const char* kUnscaled = "gradients that are not scaled by a norm";

 private:
  std::shared_ptr<State> state_;
  std::uint64_t callback_;
};

}  // namespace tandem::detail
