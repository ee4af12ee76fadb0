#pragma once

#include <string>
#include <vector>

#include "tandem/models/decoder_config.h"

namespace tandem::test {

/// A config.json of odd, small sizes. `fields` follow them, and may replace them.
inline std::string small_config(const std::string& family, const std::string& fields = "") {
  return R"({"vocab_size": 37, "hidden_size": 24, "intermediate_size": 41, "num_hidden_layers": 4,
      "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": null,
      "initializer_range": 0.2, "model_type": ")" +
         family + (fields.empty() ? "\"" : "\", " + fields) + "}";
}

inline models::DecoderConfig small_family(const std::string& family,
                                          const std::string& fields = "") {
  return models::parse_config(small_config(family, fields));
}

/// Between them, they have every kind of block and of rope. Windows and longrope's threshold are 5.
inline std::vector<models::DecoderConfig> small_families() {
  return {small_family("qwen3", R"("use_sliding_window": true, "sliding_window": 5,
              "max_window_layers": 2, "rope_scaling": {"rope_type": "yarn", "factor": 4,
              "original_max_position_embeddings": 64, "truncate": false})"),
          small_family("gemma3_text", R"("sliding_window": 5, "sliding_window_pattern": 2,
              "query_pre_attn_scalar": 11, "final_logit_softcapping": 3.0,
              "rope_scaling": {"rope_type": "linear", "factor": 8})"),
          small_family("smollm3", R"("mlp_bias": true)"),
          small_family("olmo2"),
          small_family("olmo3", R"("sliding_window": 5, "attention_bias": true,
              "rope_scaling": {"rope_type": "yarn", "factor": 8, "attention_factor": 1.2})"),
          small_family("granite", R"("embedding_multiplier": 3, "attention_multiplier": 0.2,
              "residual_multiplier": 0.6, "logits_scaling": 1.7)"),
          small_family("phi3", R"("partial_rotary_factor": 0.5, "max_position_embeddings": 40,
              "original_max_position_embeddings": 5, "rope_scaling": {"type": "longrope",
              "short_factor": [1, 1.5], "long_factor": [3, 7]})")};
}

}  // namespace tandem::test
