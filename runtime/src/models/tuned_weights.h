#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "tandem/models/decoder_config.h"

namespace tandem::models {

/// What a `Tuning`'s patterns select in one decoder, by full names.
struct TunedWeights {
  /// Linear layers, such as "model.layers.0.mlp.up_proj".
  std::set<std::string> adapted;
  /// Parameters, such as "model.norm.weight". A tied one has its first name.
  std::set<std::string> frozen;
  std::int64_t lora_rank = 0;
};

/// Throws for a bad setting, for a pattern that matches nothing, and if nothing is left to train.
TunedWeights select_tuned(const DecoderConfig& config, const Tuning& tuning);

}  // namespace tandem::models
