#pragma once

#include <torch/nn/module.h>

#include <cstdint>
#include <functional>

#include "tandem/world.h"

namespace tandem::detail {

/// Runs `function` without gradients, in evaluation mode, with BatchNorm's statistics averaged over
/// the ranks and with random numbers from `seed`. Then it gives each module its mode back, and the
/// default generators their state. All ranks call it.
void run_evaluation(World& world, torch::nn::Module& model, std::int64_t seed,
                    const std::function<void()>& function);

}  // namespace tandem::detail
