#include "nn/norm.h"

#include <optional>

#include "engine/weight_gradient.h"
#include "nn/gradient_amax.h"
#include "tandem/error.h"

namespace tandem::detail {

void check_gain(const char* call, const at::Tensor& gain, std::int64_t width) {
  if (gain.sizes() != at::IntArrayRef{width})
    throw Error("[", call, "] the gain is ", gain.sizes(), "; it must be [", width, "]");
}

void check_branch(const char* call, const at::Tensor& x, const at::Tensor& branch) {
  if (branch.defined() && branch.sizes() != x.sizes()) {
    throw Error("[", call, "] the branch is ", branch.sizes(), "; it must be ", x.sizes(),
                ", like the stream");
  }
}

NormGradients norm_gradients(const kernels::NormOperands& in, const at::Tensor& dy,
                             const at::Tensor& d_stream, bool needs_gain, bool recomputes) {
  std::optional<WeightGradient> of_gain;
  kernels::Destination destination;
  if (needs_gain) {
    const auto& gradient = of_gain.emplace(in.gain, true);
    destination = {gradient.place, gradient.adds};
  }
  const AmaxSender sender(in.x);
  const auto [dx, y] = kernels::table_for(in.x).norm_backward(in, dy, d_stream, destination,
                                                              recomputes, sender.amax());
  sender.send(dx);
  return {dx, of_gain ? of_gain->for_autograd() : at::Tensor(), y};
}

}  // namespace tandem::detail
