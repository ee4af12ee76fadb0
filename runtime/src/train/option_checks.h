#pragma once

#include "tandem/engine.h"
#include "tandem/train/trainer.h"

// Refuses, as early as that can be known, the engine's options that a run cannot use.
namespace tandem::detail {

/// Throws if the costs are known, and a host has no room for what the run will offload. It comes
/// before the model is built. All ranks call it.
void check_room_to_offload(Engine& engine, const train::Flags& flags,
                           const train::TrainerOptions& options);

/// Throws if the attached model is to run in FP8, but has no layer that allows it. Local.
void check_allows_fp8(const Engine& engine);

}  // namespace tandem::detail
