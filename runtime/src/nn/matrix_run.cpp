#include "nn/matrix_run.h"

#include <utility>

namespace tandem::detail {

void extend_runs(std::vector<MatrixRun>& runs, MatrixRun next) {
  const auto continues = [&](const MatrixRun& last) {
    const auto& a = last.matrix;
    const auto& b = next.matrix;
    return !last.bias.defined() && !next.bias.defined() && last.adds == next.adds &&
           last.column + a.size(0) == next.column && a.is_contiguous() && b.is_contiguous() &&
           a.storage().unsafeGetStorageImpl() == b.storage().unsafeGetStorageImpl() &&
           a.storage_offset() + a.numel() == b.storage_offset();
  };
  if (runs.empty() || !continues(runs.back())) return runs.push_back(std::move(next));
  auto& matrix = runs.back().matrix;
  matrix = matrix.as_strided({matrix.size(0) + next.matrix.size(0), matrix.size(1)},
                             {matrix.size(1), 1});
}

}  // namespace tandem::detail
