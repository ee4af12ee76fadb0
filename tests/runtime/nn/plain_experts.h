#pragma once

#include <torch/types.h>

#include "runtime/nn/plain.h"
#include "tandem/experts.h"

// What the experts and their auxiliary loss must equal. Nothing is sorted or sent here.
namespace tandem::test::plain {

/// 1 for each token's chosen experts, and 0 for the others.
inline Tensor chosen(const Tensor& logits, std::int64_t top_k) {
  const auto order = logits.detach().argsort(/*stable=*/true, -1, /*descending=*/true);
  return torch::zeros_like(logits).scatter(-1, order.narrow(-1, 0, top_k), 1);
}

/// Every expert runs on every token. The choices follow `deciding` if that is defined, since
/// rounding can change them.
inline nn::ExpertResult experts(const Tensor& x, const nn::ExpertWeights& weights,
                                const nn::ExpertOptions& options, const Tensor& deciding = {}) {
  const auto logits = torch::linear(x, weights.router);
  auto shares = logits.softmax(-1) *
                chosen(deciding.defined() ? deciding : logits, options.top_k).type_as(logits);
  if (options.normalizes) shares = shares / shares.sum(-1, true);
  auto sum = torch::zeros_like(x);
  for (std::int64_t i = 0; i < logits.size(-1); ++i) {
    const auto both = torch::linear(x, weights.gate_up[i]);
    sum = sum + torch::linear(options.gelu ? geglu(both) : swiglu(both), weights.down[i]) *
                    shares.narrow(-1, i, 1);
  }
  return {sum, logits};
}

/// Of one sequence, from each layer's logits of [tokens, experts].
inline Tensor auxiliary_loss(const std::vector<Tensor>& layers, std::int64_t top_k) {
  const auto pooled = torch::cat(layers);
  return (chosen(pooled, top_k).mean(0) * pooled.softmax(1).mean(0)).sum() * pooled.size(1);
}

}  // namespace tandem::test::plain
