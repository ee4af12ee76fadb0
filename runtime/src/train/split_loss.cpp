#include "train/split_loss.h"

#include <ATen/ops/ones_like.h>

#include <cstdint>

#include "tandem/error.h"

namespace tandem::detail {

train::Loss without_split_padding(train::Loss loss, const std::vector<Batch>& batches) {
  const auto& values = loss.value;
  if (!values.defined() || values.dim() == 0 || loss.weight.defined()) return loss;
  std::int64_t first = 0;
  for (const auto& batch : batches) {
    const auto& split = batch.split();
    if (!split) return loss;
    if (values.dim() < 2 || values.size(1) != split->part_length() || !batch.documents().empty()) {
      throw Error("[Loss] the shape is ", values.sizes(), ", but this rank has ",
                  split->part_length(), " positions of each split ",
                  batch.documents().empty() ? "sequence; keep those as the second dimension, or "
                                            : "row of packed documents; ",
                  "give weights that count only what is in its part");
    }
    if (!loss.weight.defined()) loss.weight = at::ones_like(values, at::kBool);
    const auto samples = batch.weights().numel();
    loss.weight.slice(0, first, first + samples).slice(1, split->unpadded_length()).zero_();
    first += samples;
  }
  return loss;
}

}  // namespace tandem::detail
