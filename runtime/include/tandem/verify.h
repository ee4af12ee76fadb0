#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "tandem/engine.h"

namespace tandem {

struct VerifyOptions {
  /// Both runs have `fp8` turned off, since its noise would hide wrong gradients.
  EngineOptions engine;
  /// The largest error that passes. The default is 1e-4 in fp32, 1.6e-2 if only `reduce_dtype` or
  /// `state_dtype` is bf16, and 3e-2 in half precision.
  std::optional<double> tolerance;
};

/// The same on all ranks.
struct VerifyReport {
  bool ok = true;
  /// The first parameter whose gradient differs, or else the one with the largest error.
  std::string parameter;
  /// Its error: the norm of the difference over the norm of the unsharded gradient. A bias whose
  /// gradient is nearly zero is measured against the gradient of its module's matrix.
  double error = 0;
  /// The result in one sentence.
  std::string message;

  explicit operator bool() const { return ok; }
};

namespace detail {

struct ModelAndLoss {
  std::shared_ptr<torch::nn::Module> model;
  std::function<at::Tensor()> loss;
};
VerifyReport verify(World& world, const std::function<ModelAndLoss(Engine&)>& build,
                    const VerifyOptions& options);

}  // namespace detail

/// Runs a model sharded and unsharded, from the same weights and random state, and compares every
/// gradient. `build(engine)` returns the model, as a holder or a shared_ptr, and `loss(model)` its
/// loss on this rank's batch; each is called twice. The whole model must fit on one rank, so give
/// it few layers. The unsharded run holds all experts, and splits sequences if the model does. TF32
/// is off meanwhile, in the whole process. All ranks call it.
template <typename Build, typename Loss>
VerifyReport verify(World& world, const Build& build, const Loss& loss,
                    const VerifyOptions& options = {}) {
  const auto build_both = [&](Engine& engine) -> detail::ModelAndLoss {
    auto model = build(engine);
    auto run = [&loss, model]() mutable -> at::Tensor { return loss(model); };
    if constexpr (requires { model.ptr(); }) {
      return {model.ptr(), run};
    } else {
      return {model, run};
    }
  };
  return detail::verify(world, build_both, options);
}

}  // namespace tandem
