#pragma once

#include <cstdint>
#include <filesystem>

#include "tandem/model_costs.h"
#include "tandem/models/decoder_config.h"

// What models cost, for the planner. All calls are local.
namespace tandem::models {

/// The decoder's, on sequences of `seq_len` tokens.
ModelCosts decoder_costs(const DecoderConfig& config, std::int64_t seq_len,
                         Layers layers = Layers::kFused, const Tuning& tuning = {},
                         EmbeddingUnits embedding_units = EmbeddingUnits::kAuto);

/// Those of any model, from a file that `tandem plan --model` takes: a list of its operations,
/// which run on `seq_len` rows for each sample, or a step that `StepProfile` has measured.
ModelCosts read_costs(const std::filesystem::path& file, std::int64_t seq_len = 1);

/// The model FLOPs of forward and backward: matrix products and the attention scores that are not
/// masked, without recomputation. A multiplication and an addition count as two. A frozen weight
/// has no product for its gradient, and of the experts only those count that a token goes to.
double flops_per_token(const DecoderConfig& config, std::int64_t seq_len,
                       const Tuning& tuning = {});

}  // namespace tandem::models
