#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// The description that the decoder is built from. All calls are local.
namespace tandem::models {

/// Slows the long rotary waves down by `factor`, as Llama 3.1 does.
struct RopeScaling {
  double factor = 8;
  double low_freq_factor = 1;
  double high_freq_factor = 4;
  double original_max_position_embeddings = 8192;
};

/// A decoder-only transformer, under Hugging Face's names. Llama, Mistral and Qwen2 are cases of
/// it.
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
};

/// Whose operations compute: libtorch's own, or those of tandem::nn. The parameters are the same.
enum class Layers : std::uint8_t { kPlain, kFused };

/// Reads the text of a config.json. Refuses a field that would change the result and is
/// unsupported.
DecoderConfig parse_config(const std::string& json);

/// The fields that decide the result, as a config.json. Checkpoints compare them as text, so one
/// that is added later must be left out where it has its default. Throws if no family has them all.
std::string config_text(const DecoderConfig& config);

/// The angle per position of each rotary pair.
std::vector<float> rotary_frequencies(const DecoderConfig& config);

}  // namespace tandem::models
