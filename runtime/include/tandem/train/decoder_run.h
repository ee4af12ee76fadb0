#pragma once

#include "tandem/models/decoder.h"
#include "tandem/train/trainer.h"

// What the flags for experts and split sequences mean for a decoder, as tandem-lm takes them.
namespace tandem::train {

/// `config` with the coefficient of --aux-loss. Throws if --expert-size or --context-size does not
/// divide what it must, and if a dense model is given a flag for experts. Local.
models::DecoderConfig decoder_config(const World& world, const Flags& flags,
                                     models::DecoderConfig config);

/// For `Callbacks::before_update`: records a sparse model's "expert_load_max", "expert_load_min"
/// and, unless it is off, "aux_loss". It waits for no device. All ranks call it.
void record_routing(World& world, Trainer& trainer, models::Decoder& model);

}  // namespace tandem::train
