#pragma once

#include <cstdint>
#include <functional>

#include "models/json_fields.h"
#include "tandem/models/decoder_config.h"

// The fields of a config.json that several families share, read as transformers reads them, and
// written. `json` already has the family's defaults.
namespace tandem::models {

/// One rope for all layers: rope_theta and rope_scaling, or the newer rope_parameters.
void read_rope(const Json& json, DecoderConfig& config);
void write_rope(const DecoderConfig& config, Json& json);

/// One for each type of layer. The older rope_scaling is that of the layers without a window.
void read_rope_by_layer_type(const Json& json, DecoderConfig& config, double sliding_theta);
void write_rope_by_layer_type(const DecoderConfig& config, Json& json);

/// layer_types and sliding_window. Without the former, `is_usually_sliding(layer)` decides.
void read_layer_types(const Json& json, DecoderConfig& config,
                      const std::function<bool(std::int64_t)>& is_usually_sliding);
void write_layer_types(const DecoderConfig& config, Json& json);

/// Throws unless `key`, the strength of a random `noise` such as dropout, is 0 or absent.
void refuse_noise(const Json& json, const char* key, const char* noise);

Activation read_activation(const Json& json, const char* key);
const char* activation_name(Activation activation);

/// Whether the decoder's own fields are nested, beside those of a vision tower.
bool is_multimodal(const Json& json);
/// The config.json of such a model's decoder alone.
Json text_model(const Json& json);

}  // namespace tandem::models
