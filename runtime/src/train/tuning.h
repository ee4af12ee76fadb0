#pragma once

#include <torch/nn/module.h>

#include <map>
#include <string>

#include "tandem/engine.h"
#include "tandem/train/flags.h"

namespace tandem::detail {

/// What LoRA and --freeze add to a run's identity. A run that has never had them gets nothing. All
/// ranks call it.
std::map<std::string, std::string> tuning_settings(World& world, const train::Flags& flags);

/// Throws if the attached `model` is not as those flags say, if nothing in it would train, or if
/// --export-adapter would fail after the last step. Local.
void check_tuning(const train::Flags& flags, const Engine& engine, const torch::nn::Module& model);

}  // namespace tandem::detail
