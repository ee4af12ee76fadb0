#include "config.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <numbers>
#include <sstream>
#include <utility>

#include "tandem/error.h"

namespace llama {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using tandem::Error;

constexpr std::uintmax_t kLargestConfig = 1 << 20;

std::vector<std::pair<std::string, Config>> presets() {
  // vocabulary, width, feed-forward, layers, heads, key-value heads, head size, eps, theta
  return {{"tiny", {256, 128, 352, 4, 4, 2, 32}},
          {"30m", {4096, 512, 1408, 8, 8, 8, 64}},
          {"135m", {49152, 576, 1536, 30, 9, 3, 64, 1e-5, 1e5, std::nullopt, true}},
          {"llama3-1b", {128256, 2048, 8192, 16, 32, 8, 64, 1e-5, 5e5, RopeScaling{32}, true}},
          {"llama3-8b", {128256, 4096, 14336, 32, 32, 8, 128, 1e-5, 5e5}},
          {"llama3-70b", {128256, 8192, 28672, 80, 64, 8, 128, 1e-5, 5e5}}};
}

const Json* find(const Json& object, const char* key) {
  const auto entry = object.find(key);
  return entry == object.end() || entry->is_null() ? nullptr : &*entry;
}

std::int64_t count(const Json& object, const char* key, std::optional<std::int64_t> fallback = {},
                   std::int64_t most = 1 << 24) {
  const Json* value = find(object, key);
  if (value == nullptr && fallback) return *fallback;
  if (value == nullptr) throw Error(key, " is missing");
  if (!value->is_number_integer() || *value < 1 || *value > most) {
    throw Error(key, " is ", *value, "; use a whole number from 1 to ", most);
  }
  return *value;
}

double positive(const Json& object, const char* key, std::optional<double> fallback = {}) {
  const Json* value = find(object, key);
  if (value == nullptr && fallback) return *fallback;
  if (value == nullptr) throw Error(key, " is missing");
  if (!value->is_number() || *value <= 0)
    throw Error(key, " is ", *value, "; use a positive number");
  return *value;
}

bool flag(const Json& object, const char* key) {
  const Json* value = find(object, key);
  if (value != nullptr && !value->is_boolean())
    throw Error(key, " is ", *value, "; use true or false");
  return value != nullptr && value->get<bool>();
}

void require(const Json& object, const char* key, const Json& supported) {
  const Json* value = find(object, key);
  if (value != nullptr && *value != supported) {
    throw Error(key, " is ", *value, ", but only ", supported.is_null() ? "null" : supported.dump(),
                " is supported");
  }
}

// Older files have rope_theta and rope_scaling, newer ones both in rope_parameters.
void read_rope(const Json& json, Config& config) {
  config.rope_theta = positive(json, "rope_theta", 10000);
  const Json* rope = find(json, "rope_scaling");
  if (rope == nullptr) rope = find(json, "rope_parameters");
  if (rope == nullptr) return;
  if (!rope->is_object()) throw Error("the rope settings are ", *rope, "; use an object");
  config.rope_theta = positive(*rope, "rope_theta", config.rope_theta);
  require(*rope, "partial_rotary_factor", 1);
  const Json type = rope->value("rope_type", rope->value("type", Json("default")));
  if (type == "default") return;
  if (type != "llama3")
    throw Error("rope_type is ", type, ", but only default and llama3 are supported");
  config.rope_scaling = {positive(*rope, "factor"), positive(*rope, "low_freq_factor"),
                         positive(*rope, "high_freq_factor"),
                         positive(*rope, "original_max_position_embeddings")};
  if (config.rope_scaling->high_freq_factor <= config.rope_scaling->low_freq_factor) {
    throw Error("high_freq_factor must be above low_freq_factor");
  }
}

}  // namespace

std::string preset_names() {
  std::string names;
  for (const auto& [name, config] : presets()) names += (names.empty() ? "" : ", ") + name;
  return names;
}

Config parse_config(const std::string& text) {
  const Json json = Json::parse(text, [](int depth, Json::parse_event_t, const Json&) {
    if (depth > 32) throw Error("it is nested too deeply");
    return true;
  });
  if (!json.is_object()) throw Error("it is no JSON object");
  require(json, "model_type", "llama");
  require(json, "hidden_act", "silu");
  require(json, "attention_dropout", 0);
  require(json, "partial_rotary_factor", 1);
  require(json, "quantization_config", nullptr);

  Config config;
  config.vocab_size = count(json, "vocab_size");
  config.hidden_size = count(json, "hidden_size");
  config.intermediate_size = count(json, "intermediate_size");
  config.num_hidden_layers = count(json, "num_hidden_layers", {}, 4096);
  config.num_attention_heads = count(json, "num_attention_heads");
  config.num_key_value_heads = count(json, "num_key_value_heads", config.num_attention_heads);
  config.head_dim = count(json, "head_dim", config.hidden_size / config.num_attention_heads);
  config.rms_norm_eps = positive(json, "rms_norm_eps", 1e-6);
  config.initializer_range = positive(json, "initializer_range", 0.02);
  config.tie_word_embeddings = flag(json, "tie_word_embeddings");
  config.attention_bias = flag(json, "attention_bias");
  config.mlp_bias = flag(json, "mlp_bias");
  read_rope(json, config);
  if (const Json* pad = find(json, "pad_token_id")) {
    if (!pad->is_number_integer() || *pad < -config.vocab_size || *pad >= config.vocab_size) {
      throw Error("pad_token_id is ", *pad, "; use a token of the vocabulary, or null");
    }
    config.pad_token_id = (pad->get<std::int64_t>() + config.vocab_size) % config.vocab_size;
  }
  if (config.num_attention_heads % config.num_key_value_heads != 0) {
    throw Error("num_attention_heads ", config.num_attention_heads,
                " is not a multiple of num_key_value_heads ", config.num_key_value_heads);
  }
  if (config.head_dim == 0 || config.head_dim % 2 != 0) {
    throw Error("head_dim is ", config.head_dim, "; rotary positions need an even size");
  }
  return config;
}

ModelSource find_model(const std::string& name) {
  for (const auto& [preset, config] : presets()) {
    if (preset == name) return {.config = config};
  }
  std::error_code ignored;
  if (!fs::exists(name, ignored)) {
    throw Error("--model '", name, "' is neither a file, a folder nor a preset (", preset_names(),
                ")");
  }
  ModelSource source;
  if (fs::is_directory(name)) source.weights = name;
  const fs::path path = source.weights ? *source.weights / "config.json" : fs::path(name);
  try {
    if (!fs::is_regular_file(path)) throw Error("there is no such file");
    if (fs::file_size(path) > kLargestConfig)
      throw Error("it is over 1 MiB, which no config.json is");
    const std::ifstream file(path);
    if (!file) throw Error("it cannot be opened");
    std::ostringstream text;
    text << file.rdbuf();
    source.config = parse_config(text.str());
  } catch (const std::exception& error) {
    throw Error("--model: '", path.string(), "': ", error.what());
  }
  if (source.weights && !fs::exists(*source.weights / "model.safetensors") &&
      !fs::exists(*source.weights / "model.safetensors.index.json")) {
    throw Error("--model: '", name,
                "' has no model.safetensors; for random weights, pass its config.json");
  }
  return source;
}

std::vector<float> rotary_frequencies(const Config& config) {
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

}  // namespace llama
