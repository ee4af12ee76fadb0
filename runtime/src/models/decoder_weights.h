#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "tandem/models/decoder_config.h"

// The decoder's weights, under Hugging Face's names. `make` makes tensors, the planner's symbols,
// or just a list of the names.
namespace tandem::models {

inline constexpr const char* kHeadName = "lm_head";

/// Throws unless the sizes make a decoder.
void check_config(const DecoderConfig& config);
/// 0 for a dense model.
std::int64_t sparse_layer_count(const DecoderConfig& config);

/// A mixture of experts.
template <typename Tensor>
struct SparseWeights {
  /// [experts, width].
  Tensor router;
  /// [experts, 2 * inner, width] and [experts, width, inner].
  Tensor gate_up, down;
};

/// The gains that a family lacks are undefined.
template <typename Affine>
struct BlockWeights {
  using Tensor = decltype(Affine::weight);

  /// Attention, or the feed-forward layer.
  struct Branch {
    /// Query, key and value, or gate and up; or one layer for them all.
    std::vector<Affine> inputs;
    Affine output;
    Tensor gain_before, gain_after;
  };

  Branch attention, feed_forward;
  /// With this, `feed_forward` has only its gains.
  std::optional<SparseWeights<Tensor>> sparse;
  Tensor query_gain, key_gain;
};

template <typename Affine>
struct RootWeights {
  using Tensor = decltype(Affine::weight);

  Tensor embedding;
  Tensor gain;
  Affine head;
};

// The order here is that of the random draws, and that of a unit's layout, in which neighbouring
// matrices take one product.
template <typename Affine, typename Make>
BlockWeights<Affine> make_block_weights(const DecoderConfig& config, std::int64_t number,
                                        Make& make) {
  const auto width = config.hidden_size;
  const bool has_experts = is_sparse(config, number);
  const auto inner = has_experts ? config.moe_intermediate_size : config.intermediate_size;
  const auto queries = config.num_attention_heads * config.head_dim;
  const auto keys = config.num_key_value_heads * config.head_dim;
  const bool qkv_bias = config.attention_bias || config.qkv_bias;
  BlockWeights<Affine> block;
  auto& attention = block.attention;
  auto& mlp = block.feed_forward;

  if (config.fused_projections) {
    attention.inputs = {make.linear("self_attn.qkv_proj", width, queries + (2 * keys), qkv_bias)};
  } else {
    attention.inputs = {make.linear("self_attn.q_proj", width, queries, qkv_bias),
                        make.linear("self_attn.k_proj", width, keys, qkv_bias),
                        make.linear("self_attn.v_proj", width, keys, qkv_bias)};
  }
  attention.output = make.linear("self_attn.o_proj", queries, width, config.attention_bias);
  if (config.qk_norm != QkNorm::kNone) {
    const bool per_head = config.qk_norm == QkNorm::kHead;
    block.query_gain = make.gain("self_attn.q_norm", per_head ? config.head_dim : queries);
    block.key_gain = make.gain("self_attn.k_norm", per_head ? config.head_dim : keys);
  }

  if (has_experts) {
    const auto count = config.num_experts;
    block.sparse = {.router = make.router("mlp.gate", width, count),
                    .gate_up = make.experts("mlp.experts.gate_up_proj", count, width, 2 * inner),
                    .down = make.experts("mlp.experts.down_proj", count, inner, width)};
  } else if (config.fused_projections) {
    mlp.inputs = {make.linear("mlp.gate_up_proj", width, 2 * inner, config.mlp_bias)};
  } else {
    mlp.inputs = {make.linear("mlp.gate_proj", width, inner, config.mlp_bias),
                  make.linear("mlp.up_proj", width, inner, config.mlp_bias)};
  }
  if (!has_experts) mlp.output = make.linear("mlp.down_proj", inner, width, config.mlp_bias);

  if (config.norm_placement != NormPlacement::kAfter)
    attention.gain_before = make.gain("input_layernorm", width);
  if (config.norm_placement == NormPlacement::kBefore) {
    mlp.gain_before = make.gain("post_attention_layernorm", width);
    return block;
  }
  attention.gain_after = make.gain("post_attention_layernorm", width);
  if (config.norm_placement == NormPlacement::kBoth)
    mlp.gain_before = make.gain("pre_feedforward_layernorm", width);
  mlp.gain_after = make.gain("post_feedforward_layernorm", width);
  return block;
}

/// The matrices of each of a block's four products, in the order in which they are joined. A
/// sparse block has only the attention's two.
template <typename Affine>
auto product_weights(const BlockWeights<Affine>& block) {
  std::vector<std::vector<typename BlockWeights<Affine>::Tensor>> products;
  for (const auto* branch : {&block.attention, &block.feed_forward}) {
    if (branch->inputs.empty()) continue;
    auto& joined = products.emplace_back();
    for (const auto& layer : branch->inputs) joined.push_back(layer.weight);
    products.push_back({branch->output.weight});
  }
  return products;
}

/// Calls `mark(weight, row_counts)` for each weight of a block that is several matrices.
template <typename Affine, typename Mark>
void mark_joined_matrices(const DecoderConfig& config, const BlockWeights<Affine>& block,
                          const Mark& mark) {
  using Rows = std::vector<std::int64_t>;
  if (block.sparse) mark(block.sparse->gate_up, Rows(2, config.moe_intermediate_size));
  if (!config.fused_projections) return;
  const auto keys = config.num_key_value_heads * config.head_dim;
  mark(block.attention.inputs[0].weight,
       Rows{config.num_attention_heads * config.head_dim, keys, keys});
  if (!block.sparse) mark(block.feed_forward.inputs[0].weight, Rows(2, config.intermediate_size));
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
                  ? make.tied(kHeadName, root.embedding)
                  : make.linear(kHeadName, config.hidden_size, config.vocab_size, false);
  return root;
}

}  // namespace tandem::models
