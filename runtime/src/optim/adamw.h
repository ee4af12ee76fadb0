#pragma once

#include <torch/optim/adamw.h>

#include <memory>

#include "tandem/optim.h"

// AdamW, for the groups of any optimizer.
namespace tandem::detail {

/// Throws, naming `optimizer`, if one is out of range.
std::unique_ptr<torch::optim::AdamWOptions> adamw_options(const AdamWOptions& options,
                                                          const char* optimizer = "AdamW");
/// One group's part of `Optimizer::update`.
void update_with_adamw(Optimizer& optimizer, const torch::optim::OptimizerParamGroup& group,
                       const at::Tensor& divisor, const at::Tensor& skip);

}  // namespace tandem::detail
