// From a config.json to the decoder's description. A family is a function and a line in the table.
#include <array>
#include <ranges>

#include "io/text.h"
#include "models/decoder_forward.h"
#include "models/json_fields.h"
#include "tandem/models/decoder_config.h"

namespace tandem::models {
namespace {

constexpr std::int64_t kMostLayers = 4096;

// Older files have rope_theta and rope_scaling, newer ones both in rope_parameters.
void read_rope(const Json& json, DecoderConfig& config) {
  config.rope_theta = positive_field(json, "rope_theta", 10000);
  const Json* rope = find_field(json, "rope_scaling");
  if (rope == nullptr) rope = find_field(json, "rope_parameters");
  if (rope == nullptr) return;
  if (!rope->is_object())
    throw Error("the rope settings are ", dump_json(*rope), "; use an object");
  config.rope_theta = positive_field(*rope, "rope_theta", config.rope_theta);
  require_field(*rope, "partial_rotary_factor", 1);
  const Json type = rope->value("rope_type", rope->value("type", Json("default")));
  if (type == "default") return;
  if (type != "llama3")
    throw Error("rope_type is ", dump_json(type), ", but only default and llama3 are supported");
  config.rope_scaling = {positive_field(*rope, "factor"), positive_field(*rope, "low_freq_factor"),
                         positive_field(*rope, "high_freq_factor"),
                         positive_field(*rope, "original_max_position_embeddings")};
}

// Null means one for each query head. Where the field is absent, each family has its own number.
void read_key_heads(const Json& json, DecoderConfig& config, std::int64_t usual) {
  const char* key = "num_key_value_heads";
  config.num_key_value_heads =
      json.contains(key) ? count_field(json, key, config.num_attention_heads) : usual;
}

// Each family has its own defaults, and passes over the fields of the others.

void read_llama(const Json& json, DecoderConfig& config) {
  config.attention_bias = flag_field(json, "attention_bias");
  config.mlp_bias = flag_field(json, "mlp_bias");
  read_key_heads(json, config, config.num_attention_heads);
}

void read_mistral(const Json& json, DecoderConfig& config) {
  require_field(json, "layer_types", nullptr);
  if (!json.contains("sliding_window") || find_field(json, "sliding_window") != nullptr)
    config.sliding_window = count_field(json, "sliding_window", 4096);
  read_key_heads(json, config, 8);
}

void read_qwen2(const Json& json, DecoderConfig& config) {
  config.qkv_bias = true;
  require_field(json, "use_sliding_window", false);
  require_field(json, "use_mrope", false);
  require_field(json, "dual_chunk_attention_config", nullptr);
  if (const Json* kinds = find_field(json, "layer_types")) {
    for (const auto& kind : *kinds)
      require_field({{"layer_types", kind}}, "layer_types", "full_attention");
  }
  read_key_heads(json, config, 32);
}

struct Family {
  const char* model_type;
  /// Follows the reading of the sizes that all share.
  void (*read)(const Json& json, DecoderConfig& config);
};

// A file without a model_type is of the first.
constexpr auto kFamilies = std::to_array<Family>(
    {{"llama", read_llama}, {"mistral", read_mistral}, {"qwen2", read_qwen2}});

const Family& family_of(const Json& json) {
  const Json* type = find_field(json, "model_type");
  for (const auto& family : kFamilies) {
    if (type == nullptr || *type == family.model_type) return family;
  }
  const auto names = kFamilies | std::views::transform(&Family::model_type);
  throw Error("model_type is ", dump_json(*type), ", but only ",
              detail::join(names | std::views::take(kFamilies.size() - 1), ", "), " and ",
              kFamilies.back().model_type, " are supported");
}

}  // namespace

DecoderConfig parse_config(const std::string& text) {
  const Json json = detail::parse_json(text);
  if (!json.is_object()) throw Error("it is no JSON object");
  require_field(json, "hidden_act", "silu");
  require_field(json, "attention_dropout", 0);
  require_field(json, "partial_rotary_factor", 1);
  require_field(json, "quantization_config", nullptr);
  require_field(json, "rope_interleaved", false);
  require_field(json, "is_causal", true);
  for (const auto* key :
       {"original_max_position_embeddings", "per_layer_config", "transformers_weights"})
    require_field(json, key, nullptr);
  require_field(json, "auto_map", nullptr);  // code of the model's own

  DecoderConfig config;
  config.vocab_size = count_field(json, "vocab_size");
  config.hidden_size = count_field(json, "hidden_size");
  config.intermediate_size = count_field(json, "intermediate_size");
  config.num_hidden_layers = count_field(json, "num_hidden_layers", {}, kMostLayers);
  config.num_attention_heads = count_field(json, "num_attention_heads");
  config.head_dim = count_field(json, "head_dim", config.hidden_size / config.num_attention_heads);
  config.rms_norm_eps = positive_field(json, "rms_norm_eps", 1e-6);
  config.initializer_range = positive_field(json, "initializer_range", 0.02);
  config.tie_word_embeddings = flag_field(json, "tie_word_embeddings");
  family_of(json).read(json, config);
  read_rope(json, config);
  if (const Json* pad = find_field(json, "pad_token_id")) {
    if (!pad->is_number_integer() || *pad < -config.vocab_size || *pad >= config.vocab_size) {
      throw Error("pad_token_id is ", dump_json(*pad), "; use a token of the vocabulary, or null");
    }
    config.pad_token_id = (pad->get<std::int64_t>() + config.vocab_size) % config.vocab_size;
  }
  check_config(config);
  return config;
}

}  // namespace tandem::models
