#include "models/micro_batch.h"

#include <torch/types.h>

#include <cstdint>
#include <span>

#include "device/upload.h"
#include "nn/attention_routes.h"
#include "tandem/batch.h"
#include "tandem/error.h"

namespace tandem::models {
namespace {

std::int64_t whole_row_length(const MicroBatch& batch) {
  return batch.split ? batch.split->length : batch.tokens.size(1);
}

void check_row_lengths(const MicroBatch& batch) {
  const auto& lengths = batch.lengths;
  if (lengths.dim() != 1 || lengths.size(0) != batch.tokens.size(0) ||
      lengths.scalar_type() != at::kLong || lengths.device() != batch.tokens.device()) {
    throw Error("[Decoder] the lengths are ", lengths.toString(), lengths.sizes(),
                "; there must be one int64 for each row of the tokens, ", batch.tokens.toString(),
                batch.tokens.sizes(), ", on their device");
  }
}

}  // namespace

void check_micro_batch_tokens(const MicroBatch& batch) {
  const auto& tokens = batch.tokens;
  if (!tokens.defined()) throw Error("[Decoder] the tokens are undefined");
  if (tokens.dim() != 2)
    throw Error("[Decoder] the tokens are ", tokens.sizes(), "; they must be [batch, length]");
  if (const auto& split = batch.split; split && tokens.size(1) != split->part_length()) {
    throw Error("[Decoder] the tokens are ", tokens.sizes(), ", but rows of ", split->length,
                " have parts of ", split->part_length(), " on ", split->group.size(),
                " ranks; pass split->part_of(rows)");
  }
  detail::check_documents("Decoder", batch.documents, tokens.size(0), whole_row_length(batch));
}

void check_micro_batch(const MicroBatch& batch) {
  const auto& tokens = batch.tokens;
  const auto& weights = batch.weights;
  if (!tokens.defined() || !batch.targets.defined() || !weights.defined())
    throw Error("[Decoder] a micro-batch needs tokens, targets and weights, but one is undefined");
  const bool is_packed = !batch.documents.empty();
  if (batch.targets.sizes() != tokens.sizes() || weights.dim() != 1 || tokens.dim() != 2 ||
      (weights.size(0) != tokens.size(0) &&
       (!is_packed || weights.size(0) != std::ssize(batch.documents)))) {
    throw Error("[Decoder] tokens, targets and weights are ", tokens.sizes(), ", ",
                batch.targets.sizes(), " and ", weights.sizes(),
                "; they must be [batch, length], the same, and [batch]",
                is_packed ? " or [documents]" : "");
  }
  check_micro_batch_tokens(batch);
}

MicroBatch micro_batch_of(const Batch& batch) {
  // The head's products have a row for each counted target. Rounded up, their sizes recur.
  constexpr std::int64_t kTargetUnit = 64;
  auto counted = batch.count_unpadded("targets");
  if (counted) counted = (*counted + kTargetUnit - 1) / kTargetUnit * kTargetUnit;
  return {.tokens = batch["tokens"],
          .targets = batch["targets"],
          .weights = batch.weights(),
          .documents = batch.documents(),
          .counted_targets = counted,
          .lengths = batch.has_lengths("tokens") ? batch.lengths("tokens") : at::Tensor(),
          .split = batch.split()};
}

at::Tensor target_weights(const MicroBatch& batch) {
  check_micro_batch(batch);
  const auto rows = batch.tokens.size(0);
  if (batch.weights.size(0) == rows) return batch.weights.unsqueeze(1);
  const auto lengths =
      detail::upload(std::as_bytes(std::span(batch.documents)), batch.weights.device());
  const auto row_length = whole_row_length(batch);
  auto whole = batch.weights.repeat_interleave(lengths.view(at::kLong), 0, rows * row_length)
                   .view({rows, row_length});
  return batch.split ? batch.split->part_of(whole) : whole;
}

at::Tensor real_tokens(const MicroBatch& batch, const at::Tensor& weights) {
  const auto counts = weights != 0;
  if (!batch.lengths.defined()) return counts.expand_as(batch.tokens);
  check_row_lengths(batch);
  const auto first = batch.split ? batch.split->offset() : 0;
  const auto positions =
      torch::arange(first, first + batch.tokens.size(1), batch.tokens.options().dtype(at::kLong));
  return counts & (positions < batch.lengths.unsqueeze(1));
}

}  // namespace tandem::models
