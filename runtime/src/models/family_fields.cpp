#include "models/family_fields.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string>
#include <vector>

#include "models/decoder_forward.h"

namespace tandem::models {
namespace {

constexpr const char* kFullLayer = "full_attention";
constexpr const char* kSlidingLayer = "sliding_attention";
constexpr const char* kOriginalLength = "original_max_position_embeddings";
// In the order of RopeType.
constexpr auto kRopeTypes = std::to_array<const char*>({"llama3", "linear", "yarn", "longrope"});

// Empty if it is absent or null.
Json object_field(const Json& json, const char* key) {
  const Json* value = find_field(json, key);
  if (value == nullptr) return Json::object();
  if (!value->is_object()) throw Error(key, " is ", dump_json(*value), "; use an object");
  return *value;
}

std::vector<double> numbers_field(const Json& json, const char* key) {
  const Json* list = find_field(json, key);
  if (list == nullptr) throw Error(key, " is missing");
  if (!list->is_array() ||
      !std::all_of(list->begin(), list->end(), [](const Json& each) { return each.is_number(); }))
    throw Error(key, " is ", dump_json(*list), "; use a list of numbers");
  return list->get<std::vector<double>>();
}

// YaRN's settings take 0 to mean that they are not given.
double nonzero_field(const Json& json, const char* key, double fallback) {
  const Json* value = find_field(json, key);
  return value != nullptr && *value == 0 ? fallback : positive_field(json, key, fallback);
}

void read_yarn(const Json& rope, RopeScaling& scaling) {
  const auto growth = [&](double weight) {
    return 1 + (0.1 * weight * std::log(std::max(scaling.factor, 1.0)));
  };
  const double above = nonzero_field(rope, "mscale", 0);
  const double below = nonzero_field(rope, "mscale_all_dim", 0);
  scaling.attention_factor = positive_field(
      rope, "attention_factor", above > 0 && below > 0 ? growth(above) / growth(below) : growth(1));
  scaling.beta_fast = nonzero_field(rope, "beta_fast", 32);
  scaling.beta_slow = nonzero_field(rope, "beta_slow", 1);
  scaling.truncate = !rope.contains("truncate") || flag_field(rope, "truncate");
}

void read_longrope(const Json& rope, RopeScaling& scaling) {
  const double growth =
      std::log(std::max(scaling.factor, 1.0)) / std::log(scaling.original_max_position_embeddings);
  scaling.attention_factor = positive_field(rope, "attention_factor", std::sqrt(1 + growth));
  scaling.short_factor = numbers_field(rope, "short_factor");
  scaling.long_factor = numbers_field(rope, "long_factor");
}

RopeScaling read_scaling(const Json& json, const Json& rope, RopeType type) {
  RopeScaling scaling{.rope_type = type};
  if (type == RopeType::kLinear) {
    scaling.factor = positive_field(rope, "factor");
    return scaling;
  }
  const auto longest = [&] { return positive_field(json, "max_position_embeddings"); };
  const double original = find_field(rope, kOriginalLength) != nullptr
                              ? positive_field(rope, kOriginalLength)
                              : longest();
  scaling.original_max_position_embeddings = original;
  const bool has_factor = find_field(rope, "factor") != nullptr;
  const bool may_lack_factor =
      type == RopeType::kLongRope || (type == RopeType::kYarn && rope.contains("factor"));
  scaling.factor =
      !has_factor && may_lack_factor ? longest() / original : positive_field(rope, "factor");
  if (type == RopeType::kYarn) read_yarn(rope, scaling);
  if (type == RopeType::kLongRope) read_longrope(rope, scaling);
  if (type == RopeType::kLlama3) {
    scaling.low_freq_factor = positive_field(rope, "low_freq_factor");
    scaling.high_freq_factor = positive_field(rope, "high_freq_factor");
  }
  return scaling;
}

Rope rope_from(const Json& json, const Json& rope, double usual_theta) {
  for (const auto* key : {"mrope_section", "short_mscale", "long_mscale", "llama_4_scaling_beta",
                          kFullLayer, kSlidingLayer})
    require_field(rope, key, nullptr);
  const double theta = positive_field(rope, "rope_theta", usual_theta);
  const Json name = rope.value("rope_type", rope.value("type", Json("default")));
  if (name == "default") return {theta};
  const auto* type =
      std::ranges::find_if(kRopeTypes, [&](const char* each) { return name == each; });
  if (type == kRopeTypes.end()) {
    throw Error("rope_type is ", dump_json(name),
                ", but only default, linear, llama3, longrope and yarn are supported");
  }
  try {
    return {theta, read_scaling(json, rope, static_cast<RopeType>(type - kRopeTypes.begin()))};
  } catch (const Error& error) {
    throw Error("rope_type ", dump_json(name), ": ", error.what());
  }
}

// Also gives `json` the length that the scaling is for.
Json scaling_json(const RopeScaling& scaling, Json& json) {
  const auto type = scaling.rope_type;
  Json rope = {{"rope_type", kRopeTypes.at(static_cast<std::size_t>(type))},
               {"factor", scaling.factor}};
  if (type == RopeType::kLinear) return rope;
  const auto original = std::llround(scaling.original_max_position_embeddings);
  json["max_position_embeddings"] = std::llround(static_cast<double>(original) * scaling.factor);
  rope[kOriginalLength] = original;
  if (type == RopeType::kLlama3) {
    rope["low_freq_factor"] = scaling.low_freq_factor;
    rope["high_freq_factor"] = scaling.high_freq_factor;
    return rope;
  }
  rope["attention_factor"] = scaling.attention_factor;
  if (type == RopeType::kYarn) {
    rope["beta_fast"] = scaling.beta_fast;
    rope["beta_slow"] = scaling.beta_slow;
    rope["truncate"] = scaling.truncate;
  } else {
    rope["short_factor"] = scaling.short_factor;
    rope["long_factor"] = scaling.long_factor;
  }
  return rope;
}

}  // namespace

void read_rope(const Json& json, DecoderConfig& config) {
  Json rope = object_field(json, "rope_scaling");
  if (rope.empty()) rope = object_field(json, "rope_parameters");
  config.partial_rotary_factor = positive_field(rope, "partial_rotary_factor",
                                                positive_field(json, "partial_rotary_factor", 1));
  if (const Json* original = find_field(json, kOriginalLength)) rope[kOriginalLength] = *original;
  auto [theta, scaling] = rope_from(json, rope, positive_field(json, "rope_theta", 10000));
  config.rope_theta = theta;
  config.rope_scaling = std::move(scaling);
}

void write_rope(const DecoderConfig& config, Json& json) {
  const auto scaling = config.rope_scaling ? scaling_json(*config.rope_scaling, json) : Json();
  json["rope_theta"] = config.rope_theta;
  json["rope_scaling"] = scaling;
}

void read_rope_by_layer_type(const Json& json, DecoderConfig& config, double sliding_theta) {
  require_field(json, "partial_rotary_factor", 1);
  const Json both = object_field(json, "rope_parameters");
  for (const auto& entry : both.items()) {
    if (entry.key() == kFullLayer || entry.key() == kSlidingLayer) continue;
    throw Error("rope_parameters has '", entry.key(),
                "', but this family takes only an object for ", kFullLayer, " and one for ",
                kSlidingLayer);
  }
  const auto read = [&](const char* layer_type, const Json& older, double usual_theta) {
    Json rope = object_field(both, layer_type);
    if (rope.empty()) rope["rope_type"] = "default";
    rope.update(older);
    rope.erase("truncate");  // transformers does not look for it here
    require_field(rope, "partial_rotary_factor", 1);
    return rope_from(json, rope, usual_theta);
  };
  auto [theta, scaling] =
      read(kFullLayer, object_field(json, "rope_scaling"), positive_field(json, "rope_theta"));
  config.rope_theta = theta;
  config.rope_scaling = std::move(scaling);
  config.sliding_rope = read(kSlidingLayer, Json::object(), sliding_theta);
}

void write_rope_by_layer_type(const DecoderConfig& config, Json& json) {
  json.erase("rope_theta");
  json.erase("rope_scaling");
  const Rope full = {config.rope_theta, config.rope_scaling};
  for (const auto& [layer_type, rope] :
       {std::pair{kSlidingLayer, config.sliding_rope.value_or(full)}, {kFullLayer, full}}) {
    Json entry = rope.scaling ? scaling_json(*rope.scaling, json) : Json{{"rope_type", "default"}};
    entry.erase("truncate");
    entry["rope_theta"] = rope.theta;
    json["rope_parameters"][layer_type] = entry;
  }
}

void read_layer_types(const Json& json, DecoderConfig& config,
                      const std::function<bool(std::int64_t)>& is_usually_sliding) {
  const Json* types = find_field(json, "layer_types");
  if (types != nullptr && (!types->is_array() || std::ssize(*types) != config.num_hidden_layers)) {
    throw Error("layer_types must be a list with an entry for each of the ",
                config.num_hidden_layers, " layers");
  }
  for (std::int64_t i = 0; i < config.num_hidden_layers; ++i) {
    if (types == nullptr) {
      config.sliding_layers.push_back(is_usually_sliding(i));
      continue;
    }
    const Json& type = (*types)[i];
    if (type != kFullLayer && type != kSlidingLayer) {
      throw Error("layer_types has ", dump_json(type), ", but only ", kFullLayer, " and ",
                  kSlidingLayer, " are supported");
    }
    config.sliding_layers.push_back(type == kSlidingLayer);
  }
  if (std::count(config.sliding_layers.begin(), config.sliding_layers.end(), true) > 0)
    config.sliding_window = count_field(json, "sliding_window");
}

void write_layer_types(const DecoderConfig& config, Json& json) {
  for (std::int64_t i = 0; i < config.num_hidden_layers; ++i)
    json["layer_types"].push_back(is_sliding(config, i) ? kSlidingLayer : kFullLayer);
}

void refuse_noise(const Json& json, const char* key, const char* noise) try {
  require_field(json, key, 0);
} catch (const Error& error) {
  throw Error(error.what(), "; to train without ", noise,
              ", set it to 0 in a copy of the model's folder");
}

Activation read_activation(const Json& json, const char* key) {
  const Json* name = find_field(json, key);
  if (name == nullptr || *name == "silu" || *name == "swish") return Activation::kSilu;
  if (*name == "gelu_pytorch_tanh" || *name == "gelu_new") return Activation::kGelu;
  throw Error(key, " is ", dump_json(*name), ", but only silu and gelu_pytorch_tanh are supported");
}

const char* activation_name(Activation activation) {
  return activation == Activation::kGelu ? "gelu_pytorch_tanh" : "silu";
}

bool is_multimodal(const Json& json) { return json.value("model_type", Json()) == "gemma3"; }

Json text_model(const Json& json) {
  Json text = object_field(json, "text_config");
  require_field(text, "model_type", "gemma3_text");
  text["model_type"] = "gemma3_text";
  text["architectures"] = Json::array({"Gemma3ForCausalLM"});
  for (const auto* key :
       {"tie_word_embeddings", "bos_token_id", "eos_token_id", "dtype", "torch_dtype", "auto_map",
        "quantization_config", "transformers_weights"}) {
    if (const Json* value = find_field(json, key)) text[key] = *value;
  }
  return text;
}

}  // namespace tandem::models
