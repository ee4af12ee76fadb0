#pragma once

#include "tandem/models/decoder.h"

namespace tandem::models {

/// Throws unless the tokens, `documents` and `split` agree.
void check_micro_batch_tokens(const MicroBatch& batch);
/// The same for all of its fields.
void check_micro_batch(const MicroBatch& batch);

/// Whether each token is of a sequence that counts, and within its row's `lengths`. `weights` are
/// the batch's `target_weights`.
at::Tensor real_tokens(const MicroBatch& batch, const at::Tensor& weights);

}  // namespace tandem::models
