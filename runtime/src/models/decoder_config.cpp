#include "tandem/models/decoder_config.h"

#include <cmath>
#include <utility>

#include "models/decoder_forward.h"
#include "models/rope.h"
#include "tandem/error.h"

namespace tandem::models {
namespace {

void check_rotary(const DecoderConfig& config) {
  if (config.head_dim < 1 || config.head_dim % 2 != 0) {
    throw Error("head_dim is ", config.head_dim, "; rotary positions need an even size");
  }
  const double share = config.partial_rotary_factor;
  const bool is_share = share > 0 && share <= 1;
  if (!is_share || rotary_size(config) < 2 || rotary_size(config) % 2 != 0) {
    throw Error("partial_rotary_factor is ", share, "; it must pick an even number of a head's ",
                config.head_dim, " elements");
  }
  check_rope({config.rope_theta, config.rope_scaling}, rotary_size(config));
  if (config.sliding_rope) check_rope(*config.sliding_rope, rotary_size(config));
}

}  // namespace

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
  for (const auto& [name, value] :
       {std::pair{"rms_norm_eps", config.rms_norm_eps},
        {"initializer_range", config.initializer_range},
        {"embedding_multiplier", config.embedding_multiplier},
        {"attention_multiplier", config.attention_multiplier.value_or(1)},
        {"residual_multiplier", config.residual_multiplier},
        {"logits_scaling", config.logits_scaling},
        {"final_logit_softcapping", config.final_logit_softcapping.value_or(1)}}) {
    if (!(value > 0)) throw Error(name, " is ", value, "; use a positive number");
  }
  for (const auto& [name, count] : {std::pair{"sliding_layers", std::ssize(config.sliding_layers)},
                                    {"rope_layers", std::ssize(config.rope_layers)}}) {
    if (count != 0 && count != config.num_hidden_layers) {
      throw Error(name, " has ", count, " entries; use one for each of the ",
                  config.num_hidden_layers, " layers, or none");
    }
  }
  if (config.num_attention_heads % config.num_key_value_heads != 0) {
    throw Error("num_attention_heads ", config.num_attention_heads,
                " is not a multiple of num_key_value_heads ", config.num_key_value_heads);
  }
  check_rotary(config);
  if (const auto pad = config.pad_token_id.value_or(0); pad < 0 || pad >= config.vocab_size)
    throw Error("pad_token_id is ", pad, "; use a token of the vocabulary, or none");
}

bool is_sliding(const DecoderConfig& config, std::int64_t number) {
  return config.sliding_window && (config.sliding_layers.empty() || config.sliding_layers[number]);
}

std::int64_t rotary_size(const DecoderConfig& config) {
  return static_cast<std::int64_t>(static_cast<double>(config.head_dim) *
                                   config.partial_rotary_factor);
}

std::vector<float> rotary_frequencies(const DecoderConfig& config) {
  return rope_frequencies({config.rope_theta, config.rope_scaling}, rotary_size(config));
}

}  // namespace tandem::models
