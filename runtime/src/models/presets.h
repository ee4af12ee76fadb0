#pragma once

#include <string>
#include <utility>
#include <vector>

#include "tandem/models/decoder_config.h"

namespace tandem::models {

/// The decoders that `--model` knows by name.
std::vector<std::pair<std::string, DecoderConfig>> presets();

}  // namespace tandem::models
