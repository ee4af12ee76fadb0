#pragma once

#include <torch/optim/optimizer.h>

#include <vector>

#include "optim/placement.h"
#include "optim/state_codec.h"
#include "tandem/optim.h"

// The state that a `tandem::Optimizer` keeps by its schema.
namespace tandem::detail {

/// Takes the host memory of the state of its offloaded slices that are trained. The base's
/// constructor cannot yet ask which optional state is needed, and leaves that out.
void reserve_host_state(Optimizer& optimizer, bool optional_too = true);

/// The slices of `group` that have a gradient and are not empty, whole, wherever they are, and
/// without their origins. Makes their state if need be.
std::vector<SlicePiece> slices_with_state(Optimizer& optimizer,
                                          const torch::optim::OptimizerParamGroup& group);

StateCodec named_state_codec(const Optimizer& optimizer);

}  // namespace tandem::detail
