#pragma once

#include <torch/types.h>

#include <vector>

#include "tandem/nn.h"

// What the fused layers must equal, from libtorch's own operations.
namespace tandem::test::plain {

using torch::Tensor;

/// With the adapter merged.
inline Tensor linear(const Tensor& x, const nn::Affine& layer) {
  if (!layer.lora_a.defined()) return torch::linear(x, layer.weight, layer.bias);
  return torch::linear(x, layer.weight + layer.lora_b.mm(layer.lora_a) * layer.lora_scale,
                       layer.bias);
}

inline Tensor joined(const Tensor& x, const std::vector<nn::Affine>& layers) {
  std::vector<Tensor> results;
  results.reserve(layers.size());
  for (const auto& layer : layers) results.push_back(plain::linear(x, layer));
  return torch::cat(results, -1);
}

inline Tensor norm(const Tensor& x, const Tensor& gain, double eps) {
  return torch::rms_norm(x, {x.size(-1)}, gain, eps);
}

inline Tensor swiglu(const Tensor& x) { return torch::silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]; }

inline Tensor geglu(const Tensor& x) {
  return torch::gelu(x.chunk(2, -1)[0], "tanh") * x.chunk(2, -1)[1];
}

inline Tensor rotary(const Tensor& x, const Tensor& cos, const Tensor& sin) {
  return x * cos + torch::cat({-x.chunk(2, -1)[1], x.chunk(2, -1)[0]}, -1) * sin;
}

inline Tensor losses(const Tensor& hidden, const nn::Affine& head, const Tensor& targets,
                     const nn::CrossEntropyOptions& options = {}) {
  auto logits = plain::linear(hidden, head).flatten(0, -2);
  if (logits.element_size() == 2) logits = logits.to(torch::kFloat);
  logits = logits * options.logit_scale;
  if (options.soft_cap > 0) logits = torch::tanh(logits / options.soft_cap) * options.soft_cap;
  return torch::cross_entropy_loss(logits, targets.flatten(), {}, at::Reduction::None)
      .view_as(targets);
}

}  // namespace tandem::test::plain
