// A family is a line in the table: its defaults, a function that reads its own fields of a
// config.json, and one that writes them.
#include "models/families.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "cost/workload.h"
#include "models/decoder_forward.h"
#include "models/family_fields.h"

namespace tandem::models {
namespace {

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

void require_layer_type(const Json& json, const char* type) {
  if (const Json* kinds = find_field(json, "layer_types")) {
    for (const auto& kind : *kinds) require_field({{"layer_types", kind}}, "layer_types", type);
  }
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
  require_layer_type(json, "full_attention");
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

void read_phi3(const Json& json, DecoderConfig& config) {
  refuse_noise(json, "resid_pdrop", "dropout");
  refuse_noise(json, "embd_pdrop", "dropout");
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

// transformers takes either spelling in both families.
std::int64_t read_expert_count(const Json& json, std::int64_t usual, std::int64_t least) {
  const auto read = [&](const char* key, std::int64_t fallback) {
    return count_field(json, key, fallback, detail::cost::kMostExperts, least);
  };
  const auto count = read("num_experts", read("num_local_experts", usual));
  if (const auto other = read("num_local_experts", count); other != count) {
    throw Error("num_experts is ", count, ", but num_local_experts is ", other,
                "; they are the same setting, so remove one");
  }
  return count;
}

// output_router_logits is passed over. transformers needs it to add the auxiliary loss, but
// releases turn it off for inference, and keep the coefficient that they were trained with.
void read_router(const Json& json, DecoderConfig& config) {
  config.num_experts_per_tok = count_field(json, "num_experts_per_tok");
  const Json& coefficient = json.at("router_aux_loss_coef");
  if (!coefficient.is_number())
    throw Error("router_aux_loss_coef is ", dump_json(coefficient), "; use a number, 0 or more");
  config.router_aux_loss_coef = coefficient;
}

void write_router(const DecoderConfig& config, Json& json) {
  json["num_experts_per_tok"] = config.num_experts_per_tok;
  json["router_aux_loss_coef"] = config.router_aux_loss_coef;
}

void read_sparse_layers(const Json& json, DecoderConfig& config) {
  const Json* list = find_field(json, "mlp_only_layers");
  const Json dense = list != nullptr ? *list : Json::array();
  if (!dense.is_array() || !std::all_of(dense.begin(), dense.end(),
                                        [](const Json& each) { return each.is_number_integer(); }))
    throw Error("mlp_only_layers is ", dump_json(dense), "; use a list of the layers' numbers");
  const auto period = count_field(json, "decoder_sparse_step", 1);
  for (std::int64_t i = 0; i < config.num_hidden_layers; ++i) {
    config.sparse_layers.push_back((i + 1) % period == 0 &&
                                   std::find(dense.begin(), dense.end(), i) == dense.end());
  }
}

void read_qwen3_moe(const Json& json, DecoderConfig& config) {
  config.attention_bias = flag_field(json, "attention_bias");
  config.qk_norm = QkNorm::kHead;
  // Unlike in qwen3, the window is that of all layers, whatever max_window_layers says.
  if (flag_field(json, "use_sliding_window") && find_field(json, "sliding_window") != nullptr)
    config.sliding_window = count_field(json, "sliding_window");
  require_layer_type(json, config.sliding_window ? "sliding_attention" : "full_attention");
  read_whole_rope(json, config);
  config.num_experts = read_expert_count(json, 128, 0);
  config.moe_intermediate_size = count_field(json, "moe_intermediate_size");
  config.norm_topk_prob = flag_field(json, "norm_topk_prob");
  read_sparse_layers(json, config);
  read_router(json, config);
}

void write_qwen3_moe(const DecoderConfig& config, Json& json) {
  json["use_sliding_window"] = config.sliding_window.has_value();
  json["num_experts"] = config.num_experts;
  json["moe_intermediate_size"] = config.moe_intermediate_size;
  json["norm_topk_prob"] = config.norm_topk_prob;
  json["mlp_only_layers"] = Json::array();
  for (std::int64_t i = 0; i < config.num_hidden_layers; ++i) {
    if (!is_sparse(config, i)) json["mlp_only_layers"].push_back(i);
  }
  write_router(config, json);
}

void read_mixtral(const Json& json, DecoderConfig& config) {
  refuse_noise(json, "router_jitter_noise", "jitter");
  read_mistral(json, config);
  config.num_experts = read_expert_count(json, 8, 1);
  config.moe_intermediate_size = config.intermediate_size;
  config.norm_topk_prob = true;
  read_router(json, config);
}

void write_mixtral(const DecoderConfig& config, Json& json) {
  write_mistral(config, json);
  json["num_local_experts"] = config.num_experts;
  json["intermediate_size"] = config.moe_intermediate_size;
  write_router(config, json);
}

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
      "hidden_act", true},
     {"qwen3_moe", "Qwen3Moe", read_qwen3_moe, write_qwen3_moe,
      R"({"max_position_embeddings": 32768, "num_key_value_heads": 4, "sliding_window": 4096,
          "moe_intermediate_size": 768, "num_experts_per_tok": 8, "router_aux_loss_coef": 0.001})"},
     {"mixtral", "Mixtral", read_mixtral, write_mixtral,
      R"({"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
          "rope_theta": 1e6, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001})"}});

}  // namespace

std::span<const Family> families() { return kFamilies; }

}  // namespace tandem::models
