#pragma once

#include <vector>

#include "cost/tape.h"
#include "models/decoder_weights.h"
#include "models/tuned_weights.h"
#include "nn/costs.h"

namespace tandem::models {

/// A decoder's weights, for the planner.
struct DecoderSymbols {
  RootWeights<detail::cost::Affine> root;
  std::vector<BlockWeights<detail::cost::Affine>> blocks;
  /// The embedding is then the first unit, and the head the last.
  bool has_embedding_units = false;
};

/// Makes them on `tape`, in the units and with the marks that `DecoderImpl` gives its own.
DecoderSymbols make_decoder_symbols(detail::cost::Tape& tape, const DecoderConfig& config,
                                    const TunedWeights& tuned, bool has_embedding_units);

}  // namespace tandem::models
