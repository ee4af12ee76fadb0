#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "kernels/table.h"
#include "nn/expert_exchange.h"
#include "nn/node.h"

namespace tandem::detail {

/// One call's steps from routed tokens to the weighted sums of their experts' results, and back,
/// outside autograd. It holds no tensor: what backward needs goes through `Saved`.
///
/// A choice's weight multiplies the activation and not the result, so that result is not saved. The
/// tokens' copy for each choice is made again in backward.
class ExpertSteps {
 public:
  /// The places among a node's saved tensors, which begin with these.
  enum Saved : std::uint8_t {
    /// The caller sets the first two.
    kGateUp,
    kDown,
    /// With a group: the rows of the tokens sent, and the tokens received.
    kSentRows,
    kReceived,
    /// Of the tokens that this rank's experts got.
    kWeights,
    kRows,
    kChoices,
    kEnds,
    kGateAndUp,
    kSavedTensors,
  };

  struct Needs {
    bool tokens;
    bool gate_up;
    bool down;
  };

  struct Gradients {
    /// The tokens' gradient is the `combine` of these two.
    at::Tensor of_rows;
    at::Tensor rows;
    at::Tensor of_weights;
    /// As autograd is to get them.
    at::Tensor of_gate_up;
    at::Tensor of_down;
  };

  explicit ExpertSteps(bool gelu) : gelu_(gelu) {}

  /// `tokens` are a contiguous matrix, which it lets go of early. With a `group` all ranks call it,
  /// and then `backward` too if it `records`.
  at::Tensor forward(at::Tensor tokens, kernels::Routes routes,
                     const std::optional<ProcessGroup>& group, bool records, Tensors& saved);
  /// `make_tokens` gives forward's again, and is called only if they are needed.
  Gradients backward(const Tensors& saved, at::Tensor dy, Needs needs,
                     const std::function<at::Tensor()>& make_tokens) const;

  /// Whether to call `backward`: a rank without a gradient for its output still serves those that
  /// have one, with zeros. With a group all ranks call it.
  bool needs_backward(bool has_gradient) const {
    return exchange_ ? exchange_->any_has_gradient(has_gradient) : has_gradient;
  }

 private:
  at::Tensor local_forward(at::Tensor tokens, const kernels::Routes& routes, Tensors& saved);
  Gradients local_backward(const Tensors& saved, at::Tensor dy, Needs needs,
                           const std::function<at::Tensor()>& make_tokens) const;

  bool gelu_;
  std::optional<ExpertExchange> exchange_;
  /// As in `GroupedProducts`.
  std::vector<std::int64_t> host_ends_;
};

}  // namespace tandem::detail
