#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace tandem::detail {

/// Matrices that follow each other in memory, as one, and the result's columns that they make.
struct MatrixRun {
  at::Tensor matrix;
  std::int64_t column;
  at::Tensor bias;
  bool adds = false;
};

/// Joins `next` to the last run if one product can serve both, and otherwise appends it.
void extend_runs(std::vector<MatrixRun>& runs, MatrixRun next);

}  // namespace tandem::detail
