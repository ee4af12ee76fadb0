#pragma once

#include "cost/workload.h"
#include "models/tuned_weights.h"
#include "tandem/models/decoder_config.h"

namespace tandem::models {

/// Throws if `choice` asks for units of tied weights.
void check_embedding_units(const DecoderConfig& config, EmbeddingUnits choice);

/// Whether a decoder's embedding and head are units in `job`, whose own `embedding_units` overrides
/// `choice`. The batch, recomputation and the device do not count, so the decoder and the planner
/// come to the same result. Nor does offloading.
bool makes_embedding_units(const DecoderConfig& config, const TunedWeights& tuned,
                           EmbeddingUnits choice, const detail::cost::Job& job);

}  // namespace tandem::models
