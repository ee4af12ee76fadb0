#pragma once

#include <torch/optim/optimizer.h>

#include <optional>
#include <string>

#include "optim/state_codec.h"
#include "tandem/optim.h"

// What libtorch's own optimizers cannot say of themselves. The fused ones use the same options and
// schemas, so each can resume its stock twin's state.
namespace tandem::detail {

OptimizerSchema adam_schema(const char* algorithm);
OptimizerSchema sgd_schema();
/// `Optimizer::needs_state` for libtorch's options.
bool stock_needs_state(const std::string& name, const torch::optim::OptimizerOptions& options);
/// Empty unless `optimizer` is exactly one of libtorch's element-wise classes.
std::optional<StateCodec> stock_state_codec(const torch::optim::Optimizer& optimizer);

/// 0 for options that are not libtorch's.
double weight_decay_of(const torch::optim::OptimizerOptions& options);
bool is_lbfgs(const torch::optim::Optimizer& optimizer);

}  // namespace tandem::detail
