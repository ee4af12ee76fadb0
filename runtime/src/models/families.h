#pragma once

#include <cstdint>
#include <span>

#include "models/json_fields.h"
#include "tandem/models/decoder_config.h"

namespace tandem::models {

inline constexpr std::int64_t kMostLayers = 4096;

/// A `model_type` of transformers that the decoder can express.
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

/// A file without a model_type is of the first, and a description of the first that can express it.
std::span<const Family> families();

}  // namespace tandem::models
