#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "tandem/model_costs.h"
#include "tandem/models/decoder_config.h"

// What models cost, for the planner. All calls are local.
namespace tandem::models {

/// Which of the decoder's weights train, in the terms of the trainer's flags. By default all do.
/// The others are stored frozen.
struct Tuning {
  /// Above 0, adapters of this rank train, and nothing else.
  std::int64_t lora_rank = 0;
  /// Patterns of the linear layers that get one; with none, the blocks' `*_proj` do.
  std::vector<std::string> lora_targets;
  /// Patterns of the parameters that do not train.
  std::vector<std::string> freeze;
};

/// The decoder's, on sequences of `seq_len` tokens.
ModelCosts decoder_costs(const DecoderConfig& config, std::int64_t seq_len,
                         Layers layers = Layers::kFused, const Tuning& tuning = {});

/// Those of any model, from a file that `tandem plan --model` takes: a list of its operations,
/// which run on `seq_len` rows for each sample, or a step that `StepProfile` has measured.
ModelCosts read_costs(const std::filesystem::path& file, std::int64_t seq_len = 1);

/// The model FLOPs of forward and backward: matrix products and the attention scores that are not
/// masked, without recomputation. A multiplication and an addition count as two. A frozen weight
/// has no product for its gradient.
double flops_per_token(const DecoderConfig& config, std::int64_t seq_len,
                       const Tuning& tuning = {});

}  // namespace tandem::models
