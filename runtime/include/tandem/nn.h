#pragma once

#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "tandem/sequence_split.h"

namespace tandem {
class Engine;
}

/// Faster forms of libtorch's layers, which also save less for backward. Under `engine.backward`
/// they write weight gradients straight into the engine's buffers. They work without an engine too.
///
/// They have no second derivative, and under autocast they are libtorch's own operations. All calls
/// are local unless they say otherwise.
namespace tandem::nn {

/// A matrix of [outputs, inputs], and a bias unless that is undefined.
struct Affine {
  at::Tensor weight;
  at::Tensor bias;
  /// A LoRA adapter of [rank, inputs] and [outputs, rank]: the layer's matrix is then
  /// `weight + lora_scale * lora_b @ lora_a`. Left undefined, they are those that `add_lora` of
  /// tandem/lora.h has given to `weight`, if any.
  at::Tensor lora_a;
  at::Tensor lora_b;
  double lora_scale = 1;
  /// Whether the three products with `weight` are in FP8 (E4M3), with or without an engine. Each
  /// operand has one scale, from its present largest magnitude; the bias and the adapter stay as
  /// they are. It needs bf16 tensors, widths that are multiples of 16, and no autocast. The weight
  /// is cast at each use; `EngineOptions::fp8` casts it once in a step, and does not need this.
  bool fp8 = false;
};

/// As `torch::linear`.
at::Tensor linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias = {});
at::Tensor linear(const at::Tensor& x, const Affine& layer);
/// The results of several layers, side by side. A unit's matrices take one product if they have no
/// biases, were registered in this order, and have a multiple of 64 elements each. In FP8,
/// neighbours share a scale and a product, with biases too, if they were allowed together or all
/// have `fp8` set.
at::Tensor joined_linear(const at::Tensor& x, const std::vector<Affine>& layers);
/// As `torch::embedding`. The row `padding_idx` gets no gradient; -1 for none.
at::Tensor embedding(const at::Tensor& weight, const at::Tensor& ids,
                     std::int64_t padding_idx = -1);

/// As `torch::rms_norm` over the last dimension. It multiplies by `gain_offset + gain`, summed in
/// fp32 or wider; Gemma's offset is 1. It saves only `x`, so its result may be edited in place.
at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& gain, double eps,
                    double gain_offset = 0);
/// `joined_linear(rms_norm(x, gain, eps), layers)`, saving only `x`.
at::Tensor norm_linear(const at::Tensor& x, const at::Tensor& gain, double eps,
                       const std::vector<Affine>& layers, double gain_offset = 0);
/// The residual stream `x + branch`, and `norm_linear` of it. Without a `branch` the stream is `x`;
/// using the returned stream in place of `x` saves a sum in backward. Do not edit the stream in
/// place.
std::array<at::Tensor, 2> add_norm_linear(const at::Tensor& x, const at::Tensor& branch,
                                          const at::Tensor& gain, double eps,
                                          const std::vector<Affine>& layers,
                                          double gain_offset = 0);

/// silu(gate) * up, where those are the halves of the last dimension.
at::Tensor swiglu(const at::Tensor& gate_and_up);
/// `linear(swiglu(gate_and_up), weight, bias)`, saving only `gate_and_up`.
at::Tensor swiglu_linear(const at::Tensor& gate_and_up, const at::Tensor& weight,
                         const at::Tensor& bias = {});
at::Tensor swiglu_linear(const at::Tensor& gate_and_up, const Affine& layer);
/// The same two with `gelu(gate, "tanh")` in place of silu.
at::Tensor geglu(const at::Tensor& gate_and_up);
at::Tensor geglu_linear(const at::Tensor& gate_and_up, const Affine& layer);

/// Rotary positions for `x` of [batch, heads, length, size], with tables of [length, size] or
/// [batch, length, size] that get no gradient. Element i pairs with element i + size / 2, as in
/// Hugging Face's models.
at::Tensor rotary(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin);

struct HeadOptions {
  /// Of a head; 0 for the tables' width. Narrower tables rotate only a head's first elements, and
  /// undefined ones nothing.
  std::int64_t size = 0;
  /// With these, query and key go through `rms_norm` before the rotation. Gains of [size] normalise
  /// each head, and gains as wide as the whole query and key normalise those.
  at::Tensor query_gain;
  at::Tensor key_gain;
  double eps = 1e-6;
  double gain_offset = 0;
};

/// Splits [batch, length, channels] into query, key and value of [batch, heads, length, size], and
/// rotates the first two. Key and value have `key_heads` each, and the query has the rest. It
/// saves `joined` only if there are gains.
std::array<at::Tensor, 3> rotary_heads(const at::Tensor& joined, const at::Tensor& cos,
                                       const at::Tensor& sin, std::int64_t key_heads,
                                       const HeadOptions& options = {});

struct AttentionOptions {
  /// Whether a token sees no later one.
  bool causal = true;
  /// How many positions, its own included, a token sees; 0 for all. It needs `causal`.
  std::int64_t window = 0;
  /// Of the scores; by default 1 / sqrt(head size).
  std::optional<double> scale;
  /// The lengths of the documents that fill the rows, row after row. A token sees only its own
  /// document, and none goes past the end of a row. Empty makes each row one.
  std::vector<std::int64_t> documents;
  /// If set, query, key, value and the result are this rank's parts of the rows, and all ranks make
  /// the call. `window` and `documents` are those of the whole rows. The group's size must divide
  /// the query's heads. A part's padding is seen by no token, and its results are 0.
  std::optional<SequenceSplit> split;
};

/// Self-attention on [batch, heads, length, size], by the fastest call that the device has for it.
/// Key and value may have fewer heads, each for a group of consecutive query heads.
at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const AttentionOptions& options = {});

struct CrossEntropyOptions {
  /// Such a target has a loss of 0.
  std::int64_t ignore_index = -100;
  /// The tokens whose logits exist at once; 0 for 256 on the CPU and 2048 on a GPU.
  std::int64_t chunk_tokens = 0;
  /// What the logits are multiplied by; positive.
  double logit_scale = 1;
  /// Unless it is 0, the scaled logits become `soft_cap * tanh(logits / soft_cap)`.
  double soft_cap = 0;
  /// At least the number of targets that are not ignored, if the caller knows it without waiting
  /// for the device. A GPU then makes logits for only that many tokens. The CPU counts by itself.
  std::optional<std::int64_t> counted_targets;
};

/// The cross-entropy of `linear(hidden, head)` for each int64 target, in fp32 or wider. The logits
/// are made a chunk at a time, and once more in backward. The head may be in a unit, as for
/// `DeferredLoss`. Its products are never in FP8.
at::Tensor linear_cross_entropy(const at::Tensor& hidden, const Affine& head,
                                const at::Tensor& targets, const CrossEntropyOptions& options = {});

/// A sum of losses whose cross-entropies are computed during backward, so that each chunk of logits
/// is made only once.
///
/// The head may be in a unit. Pass its weights from outside that unit's `forward`: adding the
/// cross-entropy is then a call of the unit, which all ranks make.
class DeferredLoss {
 public:
  /// Adds `(linear_cross_entropy(hidden, head, targets) * scales).sum()`. Undefined scales are 1.
  void add_cross_entropy(const at::Tensor& hidden, const Affine& head, const at::Tensor& targets,
                         const at::Tensor& scales = {}, const CrossEntropyOptions& options = {});
  /// Adds any other loss of one element.
  void add(const at::Tensor& loss);

  /// `engine.backward(sum, weight)`. Returns the sum, and starts a new one. All ranks call it.
  at::Tensor backward(Engine& engine, double weight = 1);
  at::Tensor backward(Engine& engine, const at::Tensor& weight);
  /// The sum so far, for validation. Throws if a term waits for backward, which none does that was
  /// added without gradients.
  at::Tensor value() const;

 private:
  at::Tensor known_;
  at::Tensor deferred_;
};

/// Runs all micro-batches through each layer before the next, by `call(layer, state)`, which brings
/// one micro-batch's state up to date. One `backward` of the sum of their losses then costs the
/// traffic of one micro-batch, but holds the activations of all. All ranks call it.
template <typename Layers, typename States, typename Call>
void by_layer(Layers&& layers, States& states, const Call& call) {
  for (auto&& layer : layers) {
    for (auto& state : states) call(layer, state);
  }
}

/// `torch::nn::Linear`, through `linear`. Its weight allows FP8 (see tandem/fp8.h).
class LinearImpl : public torch::nn::LinearImpl {
 public:
  LinearImpl(std::int64_t in_features, std::int64_t out_features)
      : LinearImpl(torch::nn::LinearOptions(in_features, out_features)) {}
  explicit LinearImpl(const torch::nn::LinearOptions& linear_options);
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): holders call it by type
  at::Tensor forward(const at::Tensor& x) { return linear(x, weight, bias); }
  std::shared_ptr<Module> clone(const std::optional<at::Device>& device = {}) const override;
};
TORCH_MODULE(Linear);

/// `torch::nn::Embedding`, through `embedding` unless it has `max_norm` or `scale_grad_by_freq`, or
/// is sparse.
class EmbeddingImpl : public torch::nn::EmbeddingImpl {
 public:
  using torch::nn::EmbeddingImpl::EmbeddingImpl;
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method)
  at::Tensor forward(const at::Tensor& ids);
  std::shared_ptr<Module> clone(const std::optional<at::Device>& device = {}) const override;
};
TORCH_MODULE(Embedding);

class RMSNormImpl : public torch::nn::Cloneable<RMSNormImpl> {
 public:
  explicit RMSNormImpl(std::int64_t width, double eps = 1e-6);
  void reset() override;
  at::Tensor forward(const at::Tensor& x) { return rms_norm(x, weight, eps_); }

  at::Tensor weight;

 private:
  std::int64_t width_;
  double eps_;
};
TORCH_MODULE(RMSNorm);

/// Llama's feed-forward layer, under Hugging Face's names. Its weights allow FP8.
class SwiGLUImpl : public torch::nn::Cloneable<SwiGLUImpl> {
 public:
  SwiGLUImpl(std::int64_t width, std::int64_t inner_width, bool has_bias = false);
  void reset() override;
  at::Tensor forward(const at::Tensor& x);
  std::shared_ptr<Module> clone(const std::optional<at::Device>& device = {}) const override;

  Linear gate_proj{nullptr}, up_proj{nullptr}, down_proj{nullptr};

 private:
  std::int64_t width_;
  std::int64_t inner_width_;
  bool has_bias_;
};
TORCH_MODULE(SwiGLU);

}  // namespace tandem::nn
