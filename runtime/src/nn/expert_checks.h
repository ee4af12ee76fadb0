#pragma once

#include <cstdint>
#include <optional>

#include "tandem/experts.h"
#include "tandem/nn.h"

namespace tandem::detail {

void check_top_k(const char* call, std::int64_t top_k, std::int64_t count);

struct CheckedExperts {
  /// With its adapter.
  nn::Affine router;
  std::optional<ProcessGroup> group;
};

/// Throws unless the operands fit together.
CheckedExperts check_experts(const char* call, const at::Tensor& x,
                             const nn::ExpertWeights& weights, const nn::ExpertOptions& options);

}  // namespace tandem::detail
