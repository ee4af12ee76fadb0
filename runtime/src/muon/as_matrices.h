#pragma once

#include <optional>
#include <vector>

#include "engine/parameter.h"
#include "schedule/matrix_owners.h"

namespace tandem::detail {

/// Empty for a parameter that Muon leaves to AdamW.
inline std::optional<MatrixWeight> as_matrices(const Parameter& parameter) {
  const auto& shape = parameter.shape;
  const bool is_joined = !parameter.joined_rows.empty();
  const bool is_stack = shape.size() == 3 && (parameter.experts || is_joined);
  // The rows of 2-D experts are vectors, such as their biases.
  const bool is_matrix = shape.size() == 2 && !parameter.experts;
  if (!parameter.in_unit || parameter.is_embedding || !(is_stack || is_matrix)) return {};
  if (parameter.slot.count == 0) return {};
  return MatrixWeight{
      .stacked = is_stack ? shape.front() : 1,
      .row_counts = is_joined ? parameter.joined_rows : std::vector{shape[shape.size() - 2]},
      .columns = shape.back(),
      .offset = parameter.slot.offset,
      .part = parameter.slot.part,
      .expert_size = parameter.slot.expert_size};
}

}  // namespace tandem::detail
