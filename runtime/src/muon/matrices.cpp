#include "tandem/matrices.h"

#include <algorithm>
#include <numeric>

#include "engine/declaration.h"
#include "tandem/error.h"

namespace tandem {

void mark_joined(const at::Tensor& weight, const std::vector<std::int64_t>& row_counts) {
  auto& declaration = detail::declaration_for("mark_joined", weight, "the weight");
  if (weight.dim() != 2 && weight.dim() != 3) {
    throw Error("[mark_joined] the weight has shape ", weight.sizes(),
                "; pass one of [rows, columns] or [count, rows, columns]");
  }
  const auto rows = weight.size(-2);
  if (std::ranges::any_of(row_counts, [&](auto count) { return count < 1 || count > rows; }) ||
      std::reduce(row_counts.begin(), row_counts.end()) != rows) {
    throw Error("[mark_joined] the row counts are ", at::IntArrayRef(row_counts),
                " for a weight of shape ", weight.sizes(), "; use positive numbers that add up to ",
                rows);
  }
  declaration.joined_rows = row_counts;
}

void mark_embedding(const at::Tensor& weight) {
  detail::declaration_for("mark_embedding", weight, "the weight").is_embedding = true;
}

}  // namespace tandem
