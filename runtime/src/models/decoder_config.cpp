#include "tandem/models/decoder_config.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "io/text.h"
#include "models/decoder_forward.h"
#include "models/json_fields.h"

namespace tandem::models {

void check_config(const DecoderConfig& config) {
  for (const auto& [name, size] : {std::pair{"vocab_size", config.vocab_size},
                                   {"hidden_size", config.hidden_size},
                                   {"intermediate_size", config.intermediate_size},
                                   {"num_hidden_layers", config.num_hidden_layers},
                                   {"num_attention_heads", config.num_attention_heads},
                                   {"num_key_value_heads", config.num_key_value_heads},
                                   {"sliding_window", config.sliding_window.value_or(1)}}) {
    if (size < 1) throw Error(name, " is ", size, "; use 1 or more");
  }
  const auto scaling = config.rope_scaling.value_or(RopeScaling());
  for (const auto& [name, value] :
       {std::pair{"rms_norm_eps", config.rms_norm_eps},
        {"initializer_range", config.initializer_range},
        {"rope_theta", config.rope_theta},
        {"factor", scaling.factor},
        {"low_freq_factor", scaling.low_freq_factor},
        {"original_max_position_embeddings", scaling.original_max_position_embeddings}}) {
    if (!(value > 0)) throw Error(name, " is ", value, "; use a positive number");
  }
  if (!(scaling.high_freq_factor > scaling.low_freq_factor))
    throw Error("high_freq_factor must be above low_freq_factor");
  if (config.num_attention_heads % config.num_key_value_heads != 0) {
    throw Error("num_attention_heads ", config.num_attention_heads,
                " is not a multiple of num_key_value_heads ", config.num_key_value_heads);
  }
  if (config.head_dim < 1 || config.head_dim % 2 != 0) {
    throw Error("head_dim is ", config.head_dim, "; rotary positions need an even size");
  }
  if (const auto pad = config.pad_token_id.value_or(0); pad < 0 || pad >= config.vocab_size)
    throw Error("pad_token_id is ", pad, "; use a token of the vocabulary, or none");
}

std::string config_text(const DecoderConfig& config) {
  const bool has_llamas_biases = config.attention_bias || config.mlp_bias;
  if (config.sliding_window ? has_llamas_biases || config.qkv_bias
                            : has_llamas_biases && config.qkv_bias) {
    throw Error(
        "[config_text] no family at Hugging Face has two of sliding_window, qkv_bias, and "
        "attention_bias or mlp_bias, so a config.json would describe another model; keep one of "
        "the three");
  }
  std::string family = config.qkv_bias ? "Qwen2" : "Llama";
  if (config.sliding_window) family = "Mistral";
  Json json = {{"architectures", {family + "ForCausalLM"}},
               {"vocab_size", config.vocab_size},
               {"hidden_size", config.hidden_size},
               {"intermediate_size", config.intermediate_size},
               {"num_hidden_layers", config.num_hidden_layers},
               {"num_attention_heads", config.num_attention_heads},
               {"num_key_value_heads", config.num_key_value_heads},
               {"head_dim", config.head_dim},
               {"rms_norm_eps", config.rms_norm_eps},
               {"rope_theta", config.rope_theta},
               {"rope_scaling", nullptr},
               {"tie_word_embeddings", config.tie_word_embeddings},
               {"attention_bias", config.attention_bias},
               {"mlp_bias", config.mlp_bias},
               {"pad_token_id", config.pad_token_id ? Json(*config.pad_token_id) : Json()}};
  json["model_type"] = detail::lower_case(family);
  if (config.sliding_window) json["sliding_window"] = *config.sliding_window;
  if (const auto& scaling = config.rope_scaling) {
    const auto original = std::llround(scaling->original_max_position_embeddings);
    json["max_position_embeddings"] = std::llround(static_cast<double>(original) * scaling->factor);
    json["rope_scaling"] = {{"rope_type", "llama3"},
                            {"factor", scaling->factor},
                            {"low_freq_factor", scaling->low_freq_factor},
                            {"high_freq_factor", scaling->high_freq_factor},
                            {"original_max_position_embeddings", original}};
  }
  return dump_json(json, 2);
}

std::vector<float> rotary_frequencies(const DecoderConfig& config) {
  std::vector<float> frequencies;
  for (std::int64_t i = 0; i < config.head_dim; i += 2) {
    double frequency =
        std::pow(config.rope_theta, -static_cast<double>(i) / static_cast<double>(config.head_dim));
    if (const auto& scaling = config.rope_scaling) {
      const double turns =
          scaling->original_max_position_embeddings * frequency / (2 * std::numbers::pi);
      const double kept = std::clamp((turns - scaling->low_freq_factor) /
                                         (scaling->high_freq_factor - scaling->low_freq_factor),
                                     0.0, 1.0);
      frequency *= kept + ((1 - kept) / scaling->factor);
    }
    frequencies.push_back(static_cast<float>(frequency));
  }
  return frequencies;
}

}  // namespace tandem::models
