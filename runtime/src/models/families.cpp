// Between a config.json and the decoder's description. A family is a line in the table: its
// defaults, a function that reads its own fields, and one that writes them.
#include <algorithm>
#include <array>
#include <cmath>
#include <ranges>

#include "io/text.h"
#include "models/decoder_forward.h"
#include "models/family_fields.h"
#include "tandem/models/decoder_config.h"

namespace tandem::models {
namespace {

constexpr std::int64_t kMostLayers = 4096;

// Each family passes over the fields of the others, as transformers does.

// In transformers, these families rotate whole heads whatever the file says.
void read_whole_rope(const Json& json, DecoderConfig& config) {
  read_rope(json, config);
  require_field({{"partial_rotary_factor", config.partial_rotary_factor}}, "partial_rotary_factor",
                1);
}

// For the families whose layer_types count only with this flag.
void check_use_of_window(const Json& json, const DecoderConfig& config) {
  if (config.sliding_window && !flag_field(json, "use_sliding_window"))
    throw Error("layer_types has sliding_attention, but use_sliding_window is false; change one");
}

void write_nothing(const DecoderConfig& /*config*/, Json& /*json*/) {}

void read_llama(const Json& json, DecoderConfig& config) {
  config.attention_bias = flag_field(json, "attention_bias");
  config.mlp_bias = flag_field(json, "mlp_bias");
  read_whole_rope(json, config);
}

void read_window(const Json& json, DecoderConfig& config) {
  require_field(json, "layer_types", nullptr);
  if (find_field(json, "sliding_window") != nullptr)
    config.sliding_window = count_field(json, "sliding_window");
}

void read_mistral(const Json& json, DecoderConfig& config) {
  read_window(json, config);
  read_whole_rope(json, config);
}

void write_mistral(const DecoderConfig& config, Json& json) {
  if (!config.sliding_window) json["sliding_window"] = nullptr;
}

void read_qwen2(const Json& json, DecoderConfig& config) {
  config.qkv_bias = true;
  require_field(json, "use_sliding_window", false);
  require_field(json, "use_mrope", false);
  if (const Json* kinds = find_field(json, "layer_types")) {
    for (const auto& kind : *kinds)
      require_field({{"layer_types", kind}}, "layer_types", "full_attention");
  }
  read_whole_rope(json, config);
}

void read_qwen3(const Json& json, DecoderConfig& config) {
  config.attention_bias = flag_field(json, "attention_bias");
  config.qk_norm = QkNorm::kHead;
  const bool has_window =
      flag_field(json, "use_sliding_window") && find_field(json, "sliding_window") != nullptr;
  const auto first = count_field(json, "max_window_layers", 28, kMostLayers, 0);
  read_layer_types(json, config, [&](std::int64_t layer) { return has_window && layer >= first; });
  check_use_of_window(json, config);
  read_whole_rope(json, config);
}

void write_qwen3(const DecoderConfig& config, Json& json) {
  json["use_sliding_window"] = config.sliding_window.has_value();
  write_layer_types(config, json);
}

void read_gemma3(const Json& json, DecoderConfig& config) {
  if (find_field(json, "hidden_activation") == nullptr)
    throw Error("hidden_activation is null; use gelu_pytorch_tanh");
  require_field(json, "attn_logit_softcapping", nullptr);
  require_field(json, "use_bidirectional_attention", false);
  config.attention_bias = flag_field(json, "attention_bias");
  config.qk_norm = QkNorm::kHead;
  config.norm_placement = NormPlacement::kBoth;
  config.gain_offset = 1;
  config.embedding_multiplier = std::sqrt(static_cast<double>(config.hidden_size));
  config.attention_multiplier = 1 / std::sqrt(positive_field(json, "query_pre_attn_scalar"));
  if (find_field(json, "final_logit_softcapping") != nullptr)
    config.final_logit_softcapping = positive_field(json, "final_logit_softcapping");
  const auto period = count_field(json, "sliding_window_pattern", 6);
  read_layer_types(json, config, [&](std::int64_t layer) { return (layer + 1) % period != 0; });
  read_rope_by_layer_type(json, config, positive_field(json, "rope_local_base_freq", 10000));
}

void write_gemma3(const DecoderConfig& config, Json& json) {
  const double scalar = std::pow(config.attention_multiplier.value_or(1), -2);
  const double whole = std::round(scalar);
  json["query_pre_attn_scalar"] =
      std::abs(scalar - whole) < 1e-9 * whole ? Json(std::llround(whole)) : Json(scalar);
  if (const auto cap = config.final_logit_softcapping) json["final_logit_softcapping"] = *cap;
  write_layer_types(config, json);
  write_rope_by_layer_type(config, json);
}

void read_smollm3(const Json& json, DecoderConfig& config) {
  read_llama(json, config);
  // Despite its name, the list has 1 for a layer that does rotate.
  const Json* list = find_field(json, "no_rope_layers");
  if (list != nullptr && (!list->is_array() || std::ssize(*list) < config.num_hidden_layers ||
                          !std::all_of(list->begin(), list->end(),
                                       [](const Json& each) { return each == 0 || each == 1; }))) {
    throw Error("no_rope_layers must be a list with 0 or 1 for each of the ",
                config.num_hidden_layers, " layers");
  }
  const auto period = count_field(json, "no_rope_layer_interval", 4);
  for (std::int64_t i = 0; i < config.num_hidden_layers; ++i)
    config.rope_layers.push_back(list != nullptr ? (*list)[i] == 1 : (i + 1) % period != 0);
  const bool has_window =
      flag_field(json, "use_sliding_window") && find_field(json, "sliding_window") != nullptr;
  read_layer_types(json, config,
                   [&](std::int64_t layer) { return has_window && !config.rope_layers[layer]; });
  check_use_of_window(json, config);
}

void write_smollm3(const DecoderConfig& config, Json& json) {
  write_qwen3(config, json);
  for (std::int64_t i = 0; i < config.num_hidden_layers; ++i)
    json["no_rope_layers"].push_back(config.rope_layers.empty() || config.rope_layers[i] ? 1 : 0);
}

void read_olmo_block(const Json& json, DecoderConfig& config) {
  config.attention_bias = flag_field(json, "attention_bias");
  config.qk_norm = QkNorm::kProjection;
  config.norm_placement = NormPlacement::kAfter;
}

void read_olmo2(const Json& json, DecoderConfig& config) {
  read_olmo_block(json, config);
  read_whole_rope(json, config);
}

void read_olmo3(const Json& json, DecoderConfig& config) {
  read_olmo_block(json, config);
  read_layer_types(json, config, [](std::int64_t layer) { return (layer + 1) % 4 != 0; });
  // transformers gives the older rope_theta to the layers without a window alone.
  read_rope_by_layer_type(json, config, 500000);
}

void write_olmo3(const DecoderConfig& config, Json& json) {
  write_layer_types(config, json);
  write_rope_by_layer_type(config, json);
}

void read_granite(const Json& json, DecoderConfig& config) {
  read_llama(json, config);
  config.embedding_multiplier = positive_field(json, "embedding_multiplier", 1);
  config.attention_multiplier = positive_field(json, "attention_multiplier", 1);
  config.residual_multiplier = positive_field(json, "residual_multiplier", 1);
  config.logits_scaling = positive_field(json, "logits_scaling", 1);
}

void write_granite(const DecoderConfig& config, Json& json) {
  json["embedding_multiplier"] = config.embedding_multiplier;
  json["attention_multiplier"] = config.attention_multiplier.value_or(1);
  json["residual_multiplier"] = config.residual_multiplier;
  json["logits_scaling"] = config.logits_scaling;
}

void refuse_dropout(const Json& json, const char* key) try {
  require_field(json, key, 0);
} catch (const Error& error) {
  throw Error(error.what(),
              "; to train without dropout, set it to 0 in a copy of the model's folder");
}

void read_phi3(const Json& json, DecoderConfig& config) {
  refuse_dropout(json, "resid_pdrop");
  refuse_dropout(json, "embd_pdrop");
  config.fused_projections = true;
  read_window(json, config);
  // Its first releases had other names for longrope.
  Json renamed = json;
  for (const auto* key : {"rope_scaling", "rope_parameters"}) {
    const Json* rope = find_field(json, key);
    if (rope == nullptr || !rope->is_object()) continue;
    const Json type = rope->value("rope_type", rope->value("type", Json()));
    if (type == "su" || type == "yarn") renamed[key]["rope_type"] = "longrope";
  }
  read_rope(renamed, config);
  if (config.rope_scaling && config.rope_scaling->rope_type != RopeType::kLongRope)
    throw Error("the rope_type of phi3 must be default or longrope");
}

void write_phi3(const DecoderConfig& config, Json& json) {
  json["partial_rotary_factor"] = config.partial_rotary_factor;
  if (const auto& scaling = config.rope_scaling)
    json["original_max_position_embeddings"] =
        std::llround(scaling->original_max_position_embeddings);
}

struct Family {
  const char* model_type;
  /// Its class in transformers, before "ForCausalLM".
  const char* architecture;
  /// Follows the reading of the fields that all share.
  void (*read)(const Json& json, DecoderConfig& config);
  /// Follows their writing.
  void (*write)(const DecoderConfig& config, Json& json);
  /// What transformers takes for absent fields. A null is not absent.
  const char* defaults;
  const char* activation_key = "hidden_act";
  /// Whether its releases name code of their own, which transformers has since taken in.
  bool passes_over_auto_map = false;
};

// A file without a model_type is of the first, and a description of the first that can express it.
constexpr auto kFamilies = std::to_array<Family>(
    {{"llama", "Llama", read_llama, write_nothing, R"({"max_position_embeddings": 2048})"},
     {"mistral", "Mistral", read_mistral, write_mistral,
      R"({"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096})"},
     {"qwen2", "Qwen2", read_qwen2, write_nothing,
      R"({"max_position_embeddings": 32768, "num_key_value_heads": 32})"},
     {"qwen3", "Qwen3", read_qwen3, write_qwen3,
      R"({"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128,
          "sliding_window": 4096})"},
     {"gemma3_text", "Gemma3", read_gemma3, write_gemma3,
      R"({"max_position_embeddings": 131072, "vocab_size": 262208, "hidden_size": 2304,
          "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
          "num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
          "pad_token_id": 0, "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
          "sliding_window": 4096, "rope_theta": 1e6})",
      "hidden_activation"},
     {"smollm3", "SmolLM3", read_smollm3, write_smollm3,
      R"({"max_position_embeddings": 32768, "num_key_value_heads": 4, "pad_token_id": 128004,
          "tie_word_embeddings": true, "rope_theta": 2e6})"},
     {"olmo2", "Olmo2", read_olmo2, write_nothing,
      R"({"max_position_embeddings": 2048, "pad_token_id": 1, "rms_norm_eps": 1e-5})"},
     {"olmo3", "Olmo3", read_olmo3, write_olmo3,
      R"({"max_position_embeddings": 2048, "pad_token_id": 1, "rms_norm_eps": 1e-5,
          "sliding_window": 4096, "rope_theta": 5e5})"},
     {"granite", "Granite", read_granite, write_granite, R"({"max_position_embeddings": 2048})"},
     {"phi3", "Phi3", read_phi3, write_phi3,
      R"({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
          "pad_token_id": 32000, "rms_norm_eps": 1e-5})",
      "hidden_act", true}});

const Family& family_of(const Json& json) {
  const Json* type = find_field(json, "model_type");
  for (const auto& family : kFamilies) {
    if (type == nullptr || *type == family.model_type) return family;
  }
  throw Error("model_type is ", dump_json(*type), ", but only ",
              detail::join(kFamilies | std::views::transform(&Family::model_type), ", "),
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
  return config;
}

DecoderConfig read_family(const Family& family, const Json& given) {
  Json json = detail::parse_json(family.defaults);
  json.update(given);
  refuse_dropout(json, "attention_dropout");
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
  for (const auto& family : kFamilies) {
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
