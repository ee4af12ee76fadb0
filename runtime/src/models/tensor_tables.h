#pragma once

#include <torch/types.h>

#include <array>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include "engine/weight_call.h"
#include "models/decoder_forward.h"
#include "tandem/experts.h"
#include "tandem/lora.h"
#include "tandem/nn.h"

// The decoder's two tables of operations on tensors.
namespace tandem::models {

/// What the two share.
struct TensorTable {
  using Tensor = at::Tensor;
  using Affine = nn::Affine;

  static Tensor scale(const Tensor& x, double factor) { return x * factor; }
  /// From [batch, heads, length, size] to [batch, length, channels].
  static Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value,
                          const Positions<Tensor>& positions, const Heads<Tensor>& heads) {
    nn::AttentionOptions options = {
        .window = heads.window, .scale = heads.scale, .documents = positions.documents};
    if (positions.split != nullptr) options.split = *positions.split;
    return nn::attention(query, key, value, options).transpose(1, 2).flatten(2);
  }
  static nn::ExpertOptions expert_options(const DecoderConfig& config) {
    return {.top_k = config.num_experts_per_tok,
            .normalizes = config.norm_topk_prob,
            .gelu = config.hidden_act == Activation::kGelu};
  }
};

struct LibtorchOperations : TensorTable {
  static Tensor embedding(const Tensor& weight, const Tensor& ids, std::int64_t padding_idx) {
    return torch::embedding(weight, ids, padding_idx);
  }
  static Tensor linear(const Tensor& x, const Affine& base) {
    const auto layer = nn::with_adapter(base);
    auto result = torch::linear(x, layer.weight, layer.bias);
    if (!layer.lora_a.defined()) return result;
    return result +
           (torch::linear(torch::linear(x, layer.lora_a), layer.lora_b) * layer.lora_scale);
  }
  static Tensor rms_norm(const Tensor& x, const Norm<Tensor>& norm) {
    if (norm.offset == 0) return torch::rms_norm(x, {x.size(-1)}, norm.gain, norm.eps);
    // In 16 bits, the sum would lose most of a small weight.
    const auto wide = at::promote_types(x.scalar_type(), at::kFloat);
    return torch::rms_norm(x.to(wide), {x.size(-1)}, norm.gain.to(wide) + norm.offset, norm.eps)
        .to(x.scalar_type());
  }
  static Tensor add(const Tensor& a, const Tensor& b) { return a + b; }
  static Tensor multiply(const Tensor& a, const Tensor& b) { return a * b; }
  static Tensor activate(const Tensor& x, Activation activation) {
    return activation == Activation::kGelu ? torch::gelu(x, "tanh") : torch::silu(x);
  }
  static Routed<Tensor> experts(const Tensor& x, const SparseWeights<Tensor>& weights,
                                const DecoderConfig& config) {
    const auto result = nn::plain_experts(x, {weights.router, weights.gate_up, weights.down},
                                          expert_options(config));
    return {result.output, result.router_logits};
  }
  /// Cuts the last dimension in these proportions.
  static std::vector<Tensor> split(const Tensor& x, std::vector<std::int64_t> shares) {
    const auto unit = x.size(-1) / std::reduce(shares.begin(), shares.end());
    for (auto& share : shares) share *= unit;
    return x.split_with_sizes(shares, -1);
  }
  static Tensor split_heads(const Tensor& x, std::int64_t size) {
    return x.unflatten(-1, {-1, size}).transpose(1, 2);
  }
  // Pairs element i with element i + half, as Hugging Face does.
  static Tensor rotary(const Tensor& x, const Tensor& cos, const Tensor& sin) {
    if (cos.dim() == 3) return rotary(x, cos.unsqueeze(1), sin.unsqueeze(1));
    if (const auto size = cos.size(-1); size < x.size(-1)) {
      const auto parts = x.split_with_sizes({size, x.size(-1) - size}, -1);
      return torch::cat({rotary(parts[0], cos, sin), parts[1]}, -1);
    }
    const auto halves = x.chunk(2, -1);
    return x * cos + torch::cat({-halves[1], halves[0]}, -1) * sin;
  }
  static Tensor logits(const Tensor& hidden, const Affine& head, double soft_cap) {
    auto scores =
        detail::call_with_weight(head.weight, {hidden}, [&] { return linear(hidden, head); });
    if (soft_cap == 0) return scores;
    return (scores / soft_cap).tanh() * soft_cap;
  }
  static Tensor linear_cross_entropy(const Tensor& hidden, const Affine& head,
                                     const Tensor& targets,
                                     const nn::CrossEntropyOptions& options) {
    const auto scores =
        logits(hidden, head, options.soft_cap).flatten(0, 1).log_softmax(-1, torch::kFloat);
    return torch::nll_loss(scores, targets.flatten(), {}, at::Reduction::None).view_as(targets);
  }
  static void add_loss(nn::DeferredLoss& sum, const Tensor& hidden, const Affine& head,
                       const Tensor& targets, const Tensor& scales,
                       const nn::CrossEntropyOptions& options) {
    sum.add((linear_cross_entropy(hidden, head, targets, options) * scales).sum());
  }
};

struct FusedLayers : TensorTable {
  static Tensor embedding(const Tensor& weight, const Tensor& ids, std::int64_t padding_idx) {
    return nn::embedding(weight, ids, padding_idx);
  }
  static Tensor linear(const Tensor& x, const Affine& layer) { return nn::linear(x, layer); }
  static Tensor joined_linear(const Tensor& x, const std::vector<Affine>& layers) {
    return nn::joined_linear(x, layers);
  }
  static Tensor rms_norm(const Tensor& x, const Norm<Tensor>& norm) {
    return nn::rms_norm(x, norm.gain, norm.eps, norm.offset);
  }
  static std::array<Tensor, 2> add_norm_linear(const Tensor& x, const Tensor& branch,
                                               const Norm<Tensor>& norm,
                                               const std::vector<Affine>& layers) {
    return nn::add_norm_linear(x, branch, norm.gain, norm.eps, layers, norm.offset);
  }
  static std::pair<Tensor, Routed<Tensor>> add_norm_experts(const Tensor& x, const Tensor& branch,
                                                            const Norm<Tensor>& norm,
                                                            const SparseWeights<Tensor>& weights,
                                                            const DecoderConfig& config) {
    const auto result = nn::add_norm_experts(x, branch, norm.gain, norm.eps,
                                             {weights.router, weights.gate_up, weights.down},
                                             expert_options(config), norm.offset);
    return {result.stream, {result.output, result.router_logits}};
  }
  static std::array<Tensor, 3> rotary_heads(const Tensor& joined,
                                            const Positions<Tensor>& positions,
                                            const Heads<Tensor>& heads) {
    const nn::HeadOptions options = {.size = heads.size,
                                     .query_gain = heads.query_norm.gain,
                                     .key_gain = heads.key_norm.gain,
                                     .eps = heads.query_norm.eps,
                                     .gain_offset = heads.query_norm.offset};
    if (!heads.rotates) return nn::rotary_heads(joined, {}, {}, heads.keys, options);
    return nn::rotary_heads(joined, positions.cos, positions.sin, heads.keys, options);
  }
  static Tensor gated_linear(const Tensor& gate_and_up, Activation activation,
                             const Affine& layer) {
    return activation == Activation::kGelu ? nn::geglu_linear(gate_and_up, layer)
                                           : nn::swiglu_linear(gate_and_up, layer);
  }
  // In place, unless autocast has made the branch narrower than the stream.
  static Tensor add(const Tensor& branch, const Tensor& stream) {
    return branch.dtype() == stream.dtype() ? branch.add_(stream) : branch + stream;
  }
  static Tensor linear_cross_entropy(const Tensor& hidden, const Affine& head,
                                     const Tensor& targets,
                                     const nn::CrossEntropyOptions& options) {
    return nn::linear_cross_entropy(hidden, head, targets, options);
  }
  static void add_loss(nn::DeferredLoss& sum, const Tensor& hidden, const Affine& head,
                       const Tensor& targets, const Tensor& scales,
                       const nn::CrossEntropyOptions& options) {
    sum.add_cross_entropy(hidden, head, targets, scales, options);
  }
};

/// Calls `use` with an object of the table's type.
template <typename Use>
auto with_table(Layers layers, const Use& use) {
  return layers == Layers::kFused ? use(FusedLayers()) : use(PlainLayers<LibtorchOperations>());
}

}  // namespace tandem::models
