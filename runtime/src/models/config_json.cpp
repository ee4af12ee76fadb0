// Between a config.json and the decoder's description: the fields that all families share.
#include <algorithm>
#include <cmath>
#include <ranges>

#include "io/text.h"
#include "models/decoder_forward.h"
#include "models/families.h"
#include "models/family_fields.h"
#include "tandem/models/decoder_config.h"

namespace tandem::models {
namespace {

const Family& family_of(const Json& json) {
  const Json* type = find_field(json, "model_type");
  for (const auto& family : families()) {
    if (type == nullptr || *type == family.model_type) return family;
  }
  throw Error("model_type is ", dump_json(*type), ", but only ",
              detail::join(families() | std::views::transform(&Family::model_type), ", "),
              " and gemma3 are supported");
}

// Leaves one description for each model, so that equal ones compare equal.
DecoderConfig without_idle_fields(DecoderConfig config) {
  const auto all_are = [](const std::vector<bool>& flags, bool value) {
    return std::find(flags.begin(), flags.end(), !value) == flags.end();
  };
  if (!config.sliding_layers.empty() && all_are(config.sliding_layers, false))
    config.sliding_window.reset();
  if (!config.sliding_window || all_are(config.sliding_layers, true)) config.sliding_layers.clear();
  if (!config.sliding_window || config.sliding_rope == Rope{config.rope_theta, config.rope_scaling})
    config.sliding_rope.reset();
  if (all_are(config.rope_layers, true)) config.rope_layers.clear();
  if (all_are(config.sparse_layers, true)) config.sparse_layers.clear();
  if (sparse_layer_count(config) > 0) return config;
  config.num_experts = config.num_experts_per_tok = config.moe_intermediate_size = 0;
  config.norm_topk_prob = false;
  config.sparse_layers.clear();
  config.router_aux_loss_coef = 0;
  return config;
}

DecoderConfig read_family(const Family& family, const Json& given) {
  Json json = detail::parse_json(family.defaults);
  json.update(given);
  refuse_noise(json, "attention_dropout", "dropout");
  require_field(json, "rope_interleaved", false);
  require_field(json, "is_causal", true);
  for (const auto* key : {"quantization_config", "per_layer_config", "transformers_weights",
                          "dual_chunk_attention_config"})
    require_field(json, key, nullptr);
  if (!family.passes_over_auto_map) require_field(json, "auto_map", nullptr);

  DecoderConfig config;
  config.vocab_size = count_field(json, "vocab_size");
  config.hidden_size = count_field(json, "hidden_size");
  config.intermediate_size = count_field(json, "intermediate_size");
  config.num_hidden_layers = count_field(json, "num_hidden_layers", {}, kMostLayers);
  config.num_attention_heads = count_field(json, "num_attention_heads");
  config.num_key_value_heads = count_field(json, "num_key_value_heads", config.num_attention_heads);
  config.head_dim = count_field(json, "head_dim", config.hidden_size / config.num_attention_heads);
  config.hidden_act = read_activation(json, family.activation_key);
  config.rms_norm_eps = positive_field(json, "rms_norm_eps", 1e-6);
  config.initializer_range = positive_field(json, "initializer_range", 0.02);
  config.tie_word_embeddings = flag_field(json, "tie_word_embeddings");
  family.read(json, config);
  if (const Json* pad = find_field(json, "pad_token_id")) {
    if (!pad->is_number_integer() || *pad < -config.vocab_size || *pad >= config.vocab_size) {
      throw Error("pad_token_id is ", dump_json(*pad), "; use a token of the vocabulary, or null");
    }
    config.pad_token_id = (pad->get<std::int64_t>() + config.vocab_size) % config.vocab_size;
  }
  check_config(config);
  return without_idle_fields(std::move(config));
}

Json write_family(const Family& family, const DecoderConfig& config) {
  Json json = {{"architectures", {detail::concat(family.architecture, "ForCausalLM")}},
               {"model_type", family.model_type},
               {"vocab_size", config.vocab_size},
               {"hidden_size", config.hidden_size},
               {"intermediate_size", config.intermediate_size},
               {"num_hidden_layers", config.num_hidden_layers},
               {"num_attention_heads", config.num_attention_heads},
               {"num_key_value_heads", config.num_key_value_heads},
               {"head_dim", config.head_dim},
               {"rms_norm_eps", config.rms_norm_eps},
               {"tie_word_embeddings", config.tie_word_embeddings},
               {"attention_bias", config.attention_bias},
               {"mlp_bias", config.mlp_bias},
               {"pad_token_id", config.pad_token_id ? Json(*config.pad_token_id) : Json()}};
  if (config.sliding_window) json["sliding_window"] = *config.sliding_window;
  if (config.hidden_act !=
      read_activation(detail::parse_json(family.defaults), family.activation_key))
    json[family.activation_key] = activation_name(config.hidden_act);
  write_rope(config, json);
  family.write(config, json);
  return json;
}

// Whether `json` reads back as `config`.
bool describes(const Family& family, const Json& json, const DecoderConfig& config) try {
  auto read = read_family(family, json);
  read.initializer_range = config.initializer_range;
  // Mixtral has no field for it, and no layer that reads it.
  if (sparse_layer_count(config) == config.num_hidden_layers)
    read.intermediate_size = config.intermediate_size;
  // Gemma's scale has been through a square root and back.
  if (read.attention_multiplier && config.attention_multiplier &&
      std::abs((*read.attention_multiplier / *config.attention_multiplier) - 1) < 1e-9)
    read.attention_multiplier = config.attention_multiplier;
  return read == config;
} catch (const Error&) {
  return false;
}

}  // namespace

DecoderConfig parse_config(const std::string& text) {
  Json json = detail::parse_json(text);
  if (!json.is_object()) throw Error("it is no JSON object");
  if (is_multimodal(json)) json = text_model(json);
  return read_family(family_of(json), json);
}

std::string config_text(const DecoderConfig& config) {
  check_config(config);
  const auto plain = without_idle_fields(config);
  for (const auto& family : families()) {
    const auto json = write_family(family, plain);
    if (describes(family, json, plain)) return dump_json(json, 2);
  }
  throw Error(
      "[config_text] no family at Hugging Face has all of these settings together, so a "
      "config.json "
      "would describe another model; for example, none has both sliding_window and qkv_bias, or "
      "qkv_bias and mlp_bias. Start from what parse_config gives for one family");
}

}  // namespace tandem::models
