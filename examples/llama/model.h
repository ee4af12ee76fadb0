#pragma once

#include <torch/nn/module.h>
#include <torch/nn/modules/container/any.h>
#include <torch/nn/pimpl.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "config.h"

// A libtorch Llama, with Hugging Face's parameter names. It knows nothing of sharding.
namespace llama {

using torch::Tensor;

/// Whose operations compute: libtorch's own, or those of tandem::nn. The parameters are the same.
enum class Layers : std::uint8_t { kPlain, kFused };

/// A linear layer. Unlike torch::nn::Linear it is initialised once, and on the device.
struct ProjectionImpl : torch::nn::Module {
  ProjectionImpl(const Tensor& matrix, bool has_bias);
  Tensor forward(const Tensor& x) const;

  Tensor weight;
  Tensor bias;
};
TORCH_MODULE(Projection);

struct NormImpl : torch::nn::Module {
  NormImpl(const Config& config, torch::Device device);
  Tensor forward(const Tensor& x) const;

  Tensor weight;
  double eps;
};
TORCH_MODULE(Norm);

struct RotaryImpl : torch::nn::Module {
  RotaryImpl(const Config& config, torch::Device device);
  /// The cosines and sines for `length` positions. The angles are fp32 whatever `dtype` is.
  std::pair<Tensor, Tensor> forward(std::int64_t length, torch::Dtype dtype) const;

  /// No buffer, since it follows from the configuration and belongs in no file.
  Tensor inv_freq;
};
TORCH_MODULE(Rotary);

struct AttentionImpl : torch::nn::Module {
  AttentionImpl(const Config& config, torch::Device device);
  Tensor forward(const Tensor& x, const Tensor& cos, const Tensor& sin);
  /// From [batch, heads, length, size] to [batch, length, channels].
  Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value) const;

  std::int64_t key_heads;
  std::int64_t head_dim;
  std::optional<std::int64_t> sliding_window;
  Projection q_proj{nullptr}, k_proj{nullptr}, v_proj{nullptr}, o_proj{nullptr};
};
TORCH_MODULE(Attention);

struct FeedForwardImpl : torch::nn::Module {
  FeedForwardImpl(const Config& config, torch::Device device);
  Tensor forward(const Tensor& x);

  Projection gate_proj{nullptr}, up_proj{nullptr}, down_proj{nullptr};
};
TORCH_MODULE(FeedForward);

struct BlockImpl : torch::nn::Module {
  BlockImpl(const Config& config, torch::Device device, Layers layers);
  Tensor forward(const Tensor& x, const Tensor& cos, const Tensor& sin);

  Layers kind;

  Attention self_attn;
  FeedForward mlp;
  Norm input_layernorm, post_attention_layernorm;
};
TORCH_MODULE(Block);

/// Gets each block as soon as it is built, with its number, and returns what takes its place.
using PlaceBlock = std::function<torch::nn::AnyModule(Block, std::int64_t)>;

struct LlamaImpl : torch::nn::Module {
  LlamaImpl(const Config& config, torch::Device device, const PlaceBlock& place, Layers which);
  /// What the head reads, for each of several micro-batches of tokens. They go layer by layer.
  std::vector<Tensor> hidden(const std::vector<Tensor>& batches);
  /// The logits, [batch, length, vocabulary], for tokens of shape [batch, length].
  Tensor forward(const Tensor& tokens) { return lm_head(hidden({tokens})[0]); }
  /// The cross-entropy of each target, in fp32; 0 for a target of -100.
  Tensor losses(const Tensor& hidden_states, const Tensor& targets);

  Layers kind;
  std::int64_t pad_token_id;
  Projection embed_tokens{nullptr};
  Rotary rotary_emb;
  std::vector<torch::nn::AnyModule> layers;
  Norm norm;
  Projection lm_head{nullptr};
};
TORCH_MODULE(Llama);

/// Whether each target has a loss.
inline Tensor counted(const Tensor& targets) { return targets >= 0; }

}  // namespace llama
