#pragma once

#include <torch/nn/module.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "engine/parameter.h"

namespace tandem::detail {

class Unit;

/// What `walk_modules` says of a module.
struct ModuleVisit {
  const torch::nn::Module& module;
  /// Its path and a dot; empty at the top.
  std::string prefix;
  /// The unit that it is or lies in, if any.
  std::shared_ptr<Unit> unit;
  bool is_unit;
};

/// What `walk_tensors` says of a registered parameter or buffer.
struct TensorVisit {
  const ModuleVisit& owner;
  std::string name;
  const at::Tensor& tensor;
  /// Whether it is a parameter of the kind that is sharded, and not a buffer or an integer one.
  bool shardable;
};

/// Visits `module` and all below it, parents first, once for each path.
void walk_modules(const torch::nn::Module& module,
                  const std::function<void(const ModuleVisit&)>& visit);
void walk_tensors(const torch::nn::Module& module,
                  const std::function<void(const TensorVisit&)>& visit);

/// The shardable parameters under `module` that no unit owns, each once, with the dtype it computes
/// in. Throws if one cannot be trained.
std::vector<Parameter> unowned_parameters(const torch::nn::Module& module,
                                          at::ScalarType compute_dtype);

/// Throws, with the sizes that would do, unless the expert size divides the experts of each marked
/// parameter under `module` that no unit owns.
void check_expert_counts(const char* call, const torch::nn::Module& module,
                         const Sharding& sharding);

/// Moves what is not sharded to the device, in its own dtype.
void move_unsharded(const torch::nn::Module& module, at::Device device);

}  // namespace tandem::detail
