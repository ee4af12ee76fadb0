#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// The description that the decoder is built from. All calls are local.
namespace tandem::models {

enum class RopeType : std::uint8_t { kLlama3, kLinear, kYarn, kLongRope };

/// Slows rotary waves down, for a longer context. Each type reads its own fields.
struct RopeScaling {
  /// Of all types but longrope.
  double factor = 8;
  /// These two are Llama 3's.
  double low_freq_factor = 1;
  double high_freq_factor = 4;
  /// Of all types but the linear one.
  double original_max_position_embeddings = 8192;
  RopeType rope_type = RopeType::kLlama3;
  /// With YaRN and longrope, it multiplies the cosines and sines.
  double attention_factor = 1;
  /// These three are YaRN's.
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;
  /// longrope's divisors, one for each rotary pair. A sequence that is longer than
  /// `original_max_position_embeddings` takes the long ones, at all of its positions.
  std::vector<double> short_factor;
  std::vector<double> long_factor;

  bool operator==(const RopeScaling&) const = default;
};

struct Rope {
  double theta = 10000;
  std::optional<RopeScaling> scaling;

  bool operator==(const Rope&) const = default;
};

/// Of the feed-forward layer's gate. The GELU is the approximation by tanh.
enum class Activation : std::uint8_t { kSilu, kGelu };
/// What an RMS norm of queries and keys spans, before they are rotated.
enum class QkNorm : std::uint8_t { kNone, kHead, kProjection };
/// Whether a block normalises what its two branches read, what they return, or both.
enum class NormPlacement : std::uint8_t { kBefore, kAfter, kBoth };

/// A decoder-only transformer, under Hugging Face's names. Each family is a case of it.
struct DecoderConfig {
  std::int64_t vocab_size = 0;
  std::int64_t hidden_size = 0;
  std::int64_t intermediate_size = 0;
  std::int64_t num_hidden_layers = 0;
  std::int64_t num_attention_heads = 0;
  std::int64_t num_key_value_heads = 0;
  std::int64_t head_dim = 0;
  double rms_norm_eps = 1e-5;
  double rope_theta = 10000;
  std::optional<RopeScaling> rope_scaling;
  bool tie_word_embeddings = false;
  bool attention_bias = false;
  bool mlp_bias = false;
  double initializer_range = 0.02;
  /// This token's embedding starts as zeros, and its lookups get no gradient.
  std::optional<std::int64_t> pad_token_id;
  /// Of the query, key and value projections alone.
  bool qkv_bias = false;
  /// How many positions, its own included, a token attends to.
  std::optional<std::int64_t> sliding_window;
  /// Whether each layer has that window. Empty means all.
  std::vector<bool> sliding_layers;
  /// The layers with a window take this in place of `rope_theta` and `rope_scaling`.
  std::optional<Rope> sliding_rope;
  /// Whether each layer rotates its queries and keys. Empty means all.
  std::vector<bool> rope_layers;
  /// The share of a head, from its start, that is rotated.
  double partial_rotary_factor = 1;
  Activation hidden_act = Activation::kSilu;
  QkNorm qk_norm = QkNorm::kNone;
  NormPlacement norm_placement = NormPlacement::kBefore;
  /// Every norm multiplies by this plus its weight, and that sum starts as 1.
  double gain_offset = 0;
  /// One `qkv_proj` and one `gate_up_proj`, in place of their parts.
  bool fused_projections = false;
  double embedding_multiplier = 1;
  /// Of the attention scores; by default 1 / sqrt(head_dim).
  std::optional<double> attention_multiplier;
  /// Of what each branch adds to the residual stream.
  double residual_multiplier = 1;
  /// Divides the logits.
  double logits_scaling = 1;
  /// The logits then become `cap * tanh(logits / cap)`.
  std::optional<double> final_logit_softcapping;
  /// Of each sparse layer, whose feed-forward layer is a mixture of experts. 0 makes the model
  /// dense, and the fields below then count for nothing.
  std::int64_t num_experts = 0;
  std::int64_t num_experts_per_tok = 0;
  /// An expert's `intermediate_size`.
  std::int64_t moe_intermediate_size = 0;
  /// Whether the probabilities of a token's experts are divided by their sum. They stay in fp32.
  bool norm_topk_prob = false;
  /// Whether each layer is sparse. Empty means all.
  std::vector<bool> sparse_layers;
  /// Of the load-balancing loss; 0 for none.
  double router_aux_loss_coef = 0;

  bool operator==(const DecoderConfig&) const = default;
};

/// Which of a decoder's weights train; by default all. Those that do not are stored once, in the
/// compute dtype. A pattern that matches nothing is an error.
struct Tuning {
  /// Above 0, linear layers get LoRA adapters of this rank, and all other weights are frozen.
  std::int64_t lora_rank = 0;
  /// An adapter's result is multiplied by alpha / rank. By default alpha is twice the rank.
  std::optional<double> lora_alpha;
  /// Patterns for the layers that get adapters. Empty means all of the blocks' `*_proj` that are
  /// linear layers, which experts and routers are not.
  std::vector<std::string> lora_targets;
  /// Patterns for the parameters to freeze. With LoRA, a layer whose weight matches gets no
  /// adapter.
  std::vector<std::string> freeze;

  /// `lora_alpha`, or its default.
  double alpha() const { return lora_alpha.value_or(2.0 * static_cast<double>(lora_rank)); }
};

/// Whose operations compute: libtorch's own, or those of tandem::nn. The parameters are the same.
enum class Layers : std::uint8_t { kPlain, kFused };

/// Whether the embedding and the head are two units, or stay in the root. Names, initial values and
/// checkpoints are the same either way.
enum class EmbeddingUnits : std::uint8_t {
  /// Units, if they are not tied and the planner shows that this saves a rank 256 MiB or more.
  kAuto,
  /// An error if they are tied.
  kAlways,
  kNever,
};

/// How a job shares out a decoder's work.
struct ParallelSizes {
  std::int64_t ranks = 1;
  /// The ranks that share one copy of the weights; 0 for all.
  std::int64_t shard_group = 0;
  /// As in `EngineOptions`.
  std::int64_t expert_size = 1;
  /// As in `LoaderOptions`.
  std::int64_t context_size = 1;
};

/// Throws unless the expert size divides the experts and the shard group, and the context size the
/// query heads and the ranks. The error lists the sizes that would.
void check_parallel_sizes(const DecoderConfig& config, const ParallelSizes& sizes);

/// Whether the feed-forward layer of block `number` is a mixture of experts.
bool is_sparse(const DecoderConfig& config, std::int64_t number);

/// Reads the text of a config.json. Refuses a field that would change the result and is
/// unsupported.
DecoderConfig parse_config(const std::string& json);

/// The fields that decide the result, as a config.json. Checkpoints compare them as text, so one
/// that is added later must be left out where it has its default. Throws if no family has them all.
std::string config_text(const DecoderConfig& config);

/// The angle per position of each rotary pair, by `rope_theta` and `rope_scaling`. With longrope,
/// those of a short sequence.
std::vector<float> rotary_frequencies(const DecoderConfig& config);

}  // namespace tandem::models
