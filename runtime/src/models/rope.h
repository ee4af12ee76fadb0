#pragma once

#include <cstdint>
#include <vector>

#include "tandem/models/decoder_config.h"

namespace tandem::models {

/// Throws unless its numbers make a rotation of `size` elements.
void check_rope(const Rope& rope, std::int64_t size);

/// The angle per position of each of the pairs in `size` elements. Only longrope has others for a
/// sequence that `is_long`.
std::vector<float> rope_frequencies(const Rope& rope, std::int64_t size, bool is_long = false);

/// What multiplies the cosines and sines.
double rope_amplitude(const Rope& rope);

}  // namespace tandem::models
