#pragma once

#include <torch/nn/module.h>

#include <functional>
#include <vector>

#include "engine/pass_driver.h"

namespace tandem::detail {

/// The units that own the parameters under `module`, in the model's order.
std::vector<Unit*> units_under(const torch::nn::Module& module, const Model& model);

/// Runs `function` while the parameters of `units` are whole tensors in fp32, then
/// stores this rank's part of them. If it throws, nothing is stored. All ranks call it.
void edit_units(PassDriver& passes, const std::vector<Unit*>& units,
                const std::function<void()>& function);

/// Runs `function` while the slices may be written, and has forward use what it wrote. All ranks
/// call it.
void edit_slices(PassDriver& passes, const std::function<void()>& function);

}  // namespace tandem::detail
