#include "model.h"

#include <torch/nn/modules/container/modulelist.h>
#include <torch/types.h>

#include <array>

#include "tandem/nn.h"

namespace llama {
namespace {

namespace fused = tandem::nn;

Tensor random_matrix(const Config& config, torch::Device device, std::int64_t in,
                     std::int64_t out) {
  return torch::empty({out, in}, device).normal_(0, config.initializer_range);
}

// Pairs element i with element i + half, as Hugging Face does.
Tensor rotate(const Tensor& x, const Tensor& cos, const Tensor& sin) {
  const auto halves = x.chunk(2, -1);
  return x * cos + torch::cat({-halves[1], halves[0]}, -1) * sin;
}

// In place, unless autocast has made the branch narrower than the stream.
Tensor plus(const Tensor& branch, const Tensor& stream) {
  return branch.dtype() == stream.dtype() ? branch.add_(stream) : branch + stream;
}

fused::Affine affine(const Projection& layer) { return {layer->weight, layer->bias}; }

// The first returns the residual stream and what attention adds to it; the second, the next stream.
std::array<Tensor, 2> fused_attention(const Attention& self, const Norm& norm, const Tensor& x,
                                      const Tensor& cos, const Tensor& sin) {
  const std::vector inputs = {affine(self->q_proj), affine(self->k_proj), affine(self->v_proj)};
  auto [stream, joined] = fused::add_norm_linear(x, {}, norm->weight, norm->eps, inputs);
  const auto [query, key, value] =
      fused::rotary_heads(std::exchange(joined, {}), cos, sin, self->key_heads);
  return {stream,
          fused::linear(self->attend(query, key, value), self->o_proj->weight, self->o_proj->bias)};
}

Tensor fused_feed_forward(const FeedForward& self, const Norm& norm, std::array<Tensor, 2> terms) {
  const std::vector inputs = {affine(self->gate_proj), affine(self->up_proj)};
  const auto [stream, joined] = fused::add_norm_linear(terms[0], std::exchange(terms[1], {}),
                                                       norm->weight, norm->eps, inputs);
  return plus(fused::swiglu_linear(joined, self->down_proj->weight, self->down_proj->bias), stream);
}

}  // namespace

ProjectionImpl::ProjectionImpl(const Tensor& matrix, bool has_bias)
    : weight(register_parameter("weight", matrix)) {
  if (has_bias) bias = register_parameter("bias", torch::zeros({matrix.size(0)}, matrix.device()));
}

Tensor ProjectionImpl::forward(const Tensor& x) const { return torch::linear(x, weight, bias); }

NormImpl::NormImpl(const Config& config, torch::Device device)
    : weight(register_parameter("weight", torch::ones({config.hidden_size}, device))),
      eps(config.rms_norm_eps) {}

Tensor NormImpl::forward(const Tensor& x) const {
  return torch::rms_norm(x, {x.size(-1)}, weight, eps);
}

RotaryImpl::RotaryImpl(const Config& config, torch::Device device)
    : inv_freq(torch::tensor(rotary_frequencies(config)).to(device)) {}

std::pair<Tensor, Tensor> RotaryImpl::forward(std::int64_t length, torch::Dtype dtype) const {
  const auto angles =
      (torch::arange(length, inv_freq.options()).unsqueeze(1) * inv_freq).repeat({1, 2});
  return {angles.cos().to(dtype), angles.sin().to(dtype)};
}

AttentionImpl::AttentionImpl(const Config& config, torch::Device device)
    : key_heads(config.num_key_value_heads),
      head_dim(config.head_dim),
      sliding_window(config.sliding_window) {
  const auto make = [&](const char* name, std::int64_t in, std::int64_t out, bool has_bias) {
    return register_module(name, Projection(random_matrix(config, device, in, out), has_bias));
  };
  const bool biased = config.attention_bias || config.qkv_bias;
  q_proj = make("q_proj", config.hidden_size, config.num_attention_heads * head_dim, biased);
  k_proj = make("k_proj", config.hidden_size, config.num_key_value_heads * head_dim, biased);
  v_proj = make("v_proj", config.hidden_size, config.num_key_value_heads * head_dim, biased);
  o_proj = make("o_proj", config.num_attention_heads * head_dim, config.hidden_size,
                config.attention_bias);
}

Tensor AttentionImpl::forward(const Tensor& x, const Tensor& cos, const Tensor& sin) {
  const auto by_head = [&](const Tensor& y) {
    return y.unflatten(-1, {-1, head_dim}).transpose(1, 2);
  };
  const auto query = rotate(by_head(q_proj(x)), cos, sin);
  const auto key = rotate(by_head(k_proj(x)), cos, sin);
  return o_proj(attend(query, key, by_head(v_proj(x))));
}

Tensor AttentionImpl::attend(const Tensor& query, const Tensor& key, const Tensor& value) const {
  const auto mixed = fused::attention(query, key, value, {.window = sliding_window.value_or(0)});
  return mixed.transpose(1, 2).flatten(2);
}

FeedForwardImpl::FeedForwardImpl(const Config& config, torch::Device device) {
  const auto make = [&](const char* name, std::int64_t in, std::int64_t out) {
    return register_module(name,
                           Projection(random_matrix(config, device, in, out), config.mlp_bias));
  };
  gate_proj = make("gate_proj", config.hidden_size, config.intermediate_size);
  up_proj = make("up_proj", config.hidden_size, config.intermediate_size);
  down_proj = make("down_proj", config.intermediate_size, config.hidden_size);
}

Tensor FeedForwardImpl::forward(const Tensor& x) {
  return down_proj(torch::silu(gate_proj(x)) * up_proj(x));
}

BlockImpl::BlockImpl(const Config& config, torch::Device device, Layers layers)
    : kind(layers),
      self_attn(register_module("self_attn", Attention(config, device))),
      mlp(register_module("mlp", FeedForward(config, device))),
      input_layernorm(register_module("input_layernorm", Norm(config, device))),
      post_attention_layernorm(register_module("post_attention_layernorm", Norm(config, device))) {}

Tensor BlockImpl::forward(const Tensor& x, const Tensor& cos, const Tensor& sin) {
  if (kind == Layers::kFused) {
    return fused_feed_forward(mlp, post_attention_layernorm,
                              fused_attention(self_attn, input_layernorm, x, cos, sin));
  }
  const auto attended = x + self_attn(input_layernorm(x), cos, sin);
  return attended + mlp(post_attention_layernorm(attended));
}

LlamaImpl::LlamaImpl(const Config& config, torch::Device device, const PlaceBlock& place,
                     Layers which)
    : kind(which),
      pad_token_id(config.pad_token_id.value_or(-1)),
      rotary_emb(config, device),
      norm(config, device) {
  const auto model = register_module("model", std::make_shared<torch::nn::Module>("LlamaModel"));
  const auto table = [&] {
    return random_matrix(config, device, config.hidden_size, config.vocab_size);
  };
  const auto embeddings = table();
  if (pad_token_id >= 0) embeddings[pad_token_id].zero_();
  embed_tokens = model->register_module("embed_tokens", Projection(embeddings, false));

  const auto list = model->register_module("layers", torch::nn::ModuleList());
  for (std::int64_t i = 0; i < config.num_hidden_layers; ++i) {
    list->push_back(layers.emplace_back(place(Block(config, device, kind), i)).ptr());
  }
  model->register_module("norm", norm);
  model->register_module("rotary_emb", rotary_emb);
  lm_head = register_module("lm_head",
                            Projection(config.tie_word_embeddings ? embeddings : table(), false));
}

std::vector<Tensor> LlamaImpl::hidden(const std::vector<Tensor>& batches) {
  struct State {
    Tensor x;
    std::pair<Tensor, Tensor> tables;
  };
  const bool is_fused = kind == Layers::kFused;
  const auto& table = embed_tokens->weight;
  std::vector<State> states;
  states.reserve(batches.size());
  for (const auto& tokens : batches) {
    states.push_back({is_fused ? fused::embedding(table, tokens, pad_token_id)
                               : torch::embedding(table, tokens, pad_token_id),
                      rotary_emb(tokens.size(1), table.scalar_type())});
  }
  fused::by_layer(layers, states, [](auto& layer, State& state) {
    state.x = layer.forward(state.x, state.tables.first, state.tables.second);
  });
  std::vector<Tensor> results;
  for (auto& state : states) {
    const auto x = std::move(state.x);
    results.push_back(is_fused ? fused::rms_norm(x, norm->weight, norm->eps) : norm(x));
  }
  return results;
}

Tensor LlamaImpl::losses(const Tensor& hidden_states, const Tensor& targets) {
  if (kind == Layers::kFused)
    return fused::linear_cross_entropy(hidden_states, affine(lm_head), targets);
  const auto scores = lm_head(hidden_states).flatten(0, 1).log_softmax(-1, torch::kFloat);
  return torch::nll_loss(scores, targets.flatten(), {}, at::Reduction::None).view_as(targets);
}

}  // namespace llama
