#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "tandem/models/decoder_config.h"

// The decoder: its weights and its forward, each written once. They are templates over a table of
// operations. decoder.cpp runs them on tensors, with plain or fused layers, and costs.cpp on the
// planner's symbols. A table has the types `Tensor` and `Affine`, and the operations used here.
// Those on heads take the length and the head size from a rotary table.
namespace tandem::models {

/// Throws unless the sizes make a decoder.
void check_config(const DecoderConfig& config);

template <typename Affine>
struct BlockWeights {
  using Tensor = decltype(Affine::weight);

  Affine query, key, value, output;
  Affine gate, up, down;
  Tensor attention_gain, feed_forward_gain;
};

template <typename Affine>
struct RootWeights {
  using Tensor = decltype(Affine::weight);

  Tensor embedding;
  Tensor gain;
  Affine head;
};

template <typename Tensor>
struct RotaryTables {
  Tensor cos;
  Tensor sin;
};

// `make` makes parameters under Hugging Face's names. Their order here is that of the random draws,
// and that of a unit's layout, in which neighbouring matrices take one product.
template <typename Affine, typename Make>
BlockWeights<Affine> make_block_weights(const DecoderConfig& config, Make& make) {
  const auto width = config.hidden_size;
  const auto inner = config.intermediate_size;
  const auto queries = config.num_attention_heads * config.head_dim;
  const auto keys = config.num_key_value_heads * config.head_dim;
  const bool qkv_bias = config.attention_bias || config.qkv_bias;
  return {make.linear("self_attn.q_proj", width, queries, qkv_bias),
          make.linear("self_attn.k_proj", width, keys, qkv_bias),
          make.linear("self_attn.v_proj", width, keys, qkv_bias),
          make.linear("self_attn.o_proj", queries, width, config.attention_bias),
          make.linear("mlp.gate_proj", width, inner, config.mlp_bias),
          make.linear("mlp.up_proj", width, inner, config.mlp_bias),
          make.linear("mlp.down_proj", inner, width, config.mlp_bias),
          make.gain("input_layernorm", width),
          make.gain("post_attention_layernorm", width)};
}

/// `add_block(name, number)` makes each block in its turn.
template <typename Affine, typename Make, typename AddBlock>
RootWeights<Affine> make_decoder_weights(const DecoderConfig& config, Make& make,
                                         const AddBlock& add_block) {
  check_config(config);
  RootWeights<Affine> root;
  root.embedding = make.embedding("model.embed_tokens", config.vocab_size, config.hidden_size,
                                  config.pad_token_id);
  for (std::int64_t i = 0; i < config.num_hidden_layers; ++i) add_block("model.layers", i);
  root.gain = make.gain("model.norm", config.hidden_size);
  root.head = config.tie_word_embeddings
                  ? make.tied("lm_head", root.embedding)
                  : make.linear("lm_head", config.hidden_size, config.vocab_size, false);
  return root;
}

// `std::exchange` lets go of a tensor as soon as it has been read, which lowers the peak of memory.

/// The residual stream, and what attention adds to it.
template <typename Table, typename Tensor = typename Table::Tensor>
std::array<Tensor, 2> attention_branch(const DecoderConfig& config,
                                       const BlockWeights<typename Table::Affine>& weights,
                                       const Tensor& x, const RotaryTables<Tensor>& rotary) {
  auto [stream, projected] =
      Table::add_norm_linear(x, {}, weights.attention_gain, config.rms_norm_eps,
                             {weights.query, weights.key, weights.value});
  const auto [query, key, value] = Table::rotary_heads(std::exchange(projected, {}), rotary.cos,
                                                       rotary.sin, config.num_key_value_heads);
  const auto mixed =
      Table::attention(query, key, value, rotary.cos, config.sliding_window.value_or(0));
  return {stream, Table::linear(mixed, weights.output)};
}

template <typename Table, typename Tensor = typename Table::Tensor>
Tensor block_forward(const DecoderConfig& config,
                     const BlockWeights<typename Table::Affine>& weights, const Tensor& x,
                     const RotaryTables<Tensor>& rotary) {
  auto [input, attended] = attention_branch<Table>(config, weights, x, rotary);
  const auto [stream, gate_and_up] =
      Table::add_norm_linear(input, std::exchange(attended, {}), weights.feed_forward_gain,
                             config.rms_norm_eps, {weights.gate, weights.up});
  return Table::add(Table::swiglu_linear(gate_and_up, weights.down), stream);
}

/// What the head reads, for each micro-batch of tokens. All go through a block before the next, by
/// `call_block(number, x, rotary)`. `rotary_for(tokens)` makes the tables.
template <typename Table, typename Tensor, typename RotaryFor, typename CallBlock>
std::vector<Tensor> decoder_forward(const DecoderConfig& config,
                                    const RootWeights<typename Table::Affine>& weights,
                                    const std::vector<Tensor>& batches, const RotaryFor& rotary_for,
                                    const CallBlock& call_block) {
  std::vector<Tensor> states;
  std::vector<RotaryTables<Tensor>> tables;
  for (const auto& tokens : batches) {
    states.push_back(Table::embedding(weights.embedding, tokens, config.pad_token_id.value_or(-1)));
    tables.push_back(rotary_for(tokens));
  }
  for (std::int64_t block = 0; block < config.num_hidden_layers; ++block) {
    for (std::size_t i = 0; i < states.size(); ++i)
      states[i] = call_block(block, states[i], tables[i]);
  }
  for (auto& x : states) x = Table::rms_norm(x, weights.gain, config.rms_norm_eps);
  return states;
}

/// The table of plain layers: what the fused ones compute, from libtorch's own `Operations`. The
/// results of several layers stay separate tensors.
template <typename Operations>
struct PlainLayers : Operations {
  using Tensor = typename Operations::Tensor;
  using Affine = typename Operations::Affine;
  using Projected = std::vector<Tensor>;

  static std::pair<Tensor, Projected> add_norm_linear(const Tensor& x, const Tensor& branch,
                                                      const Tensor& gain, double eps,
                                                      const std::vector<Affine>& layers) {
    const auto stream = branch.defined() ? Operations::add(x, branch) : x;
    const auto normed = Operations::rms_norm(stream, gain, eps);
    Projected results;
    for (const auto& layer : layers) results.push_back(Operations::linear(normed, layer));
    return {stream, std::move(results)};
  }

  static std::array<Tensor, 3> rotary_heads(Projected projected, const Tensor& cos,
                                            const Tensor& sin, std::int64_t /*key_heads*/) {
    for (auto& each : projected) each = Operations::split_heads(each, cos);
    for (const int i : {0, 1}) projected[i] = Operations::rotary(projected[i], cos, sin);
    return {projected[0], projected[1], projected[2]};
  }

  static Tensor swiglu_linear(const Projected& gate_and_up, const Affine& layer) {
    return Operations::linear(
        Operations::multiply(Operations::silu(gate_and_up[0]), gate_and_up[1]), layer);
  }
};

}  // namespace tandem::models
