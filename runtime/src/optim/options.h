#pragma once

#include <torch/optim/optimizer.h>

#include <cmath>
#include <limits>

#include "tandem/error.h"

namespace tandem::detail {

/// Throws unless 0 <= value < limit.
inline void check_option(const char* optimizer, const char* name, double value,
                         double limit = std::numeric_limits<double>::infinity()) {
  if (value >= 0 && value < limit) return;
  throw Error("[", optimizer, "] ", name, " is ", value, "; use 0 or more",
              std::isinf(limit) ? "" : concat(", below ", limit));
}

/// `kind` is what precedes "Options" in the class's name, if that is not `optimizer`.
template <typename Options>
const Options& options_of(const char* optimizer, const torch::optim::OptimizerParamGroup& group,
                          const char* kind = nullptr) {
  const auto* options = dynamic_cast<const Options*>(&group.options());
  if (options == nullptr) {
    throw Error("[", optimizer, "] a group has another optimizer's options; use torch::optim::",
                kind != nullptr ? kind : optimizer, "Options");
  }
  return *options;
}

}  // namespace tandem::detail
