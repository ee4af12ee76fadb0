#pragma once

#include <functional>
#include <vector>

#include "engine/engine_state.h"

namespace tandem::detail {

/// The units that own the parameters under `module`, in the model's order.
std::vector<Unit*> units_under(const torch::nn::Module& module, EngineState& engine);

/// Runs `function` while the parameters of `units` are whole fp32 tensors, then stores this rank's
/// part of them. If it throws, nothing is stored. All ranks call it.
void edit_units(EngineState& engine, const std::vector<Unit*>& units,
                const std::function<void()>& function);

/// Runs `function` while the slices may be written, and makes their values the model's.
void edit_slices(EngineState& engine, const std::function<void()>& function);

}  // namespace tandem::detail
