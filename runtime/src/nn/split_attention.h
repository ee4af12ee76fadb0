#pragma once

#include <ATen/core/Tensor.h>

#include "nn/attention_routes.h"
#include "tandem/nn.h"
#include "tandem/sequence_split.h"

// The two all-to-alls around attention on split sequences, as in DeepSpeed-Ulysses. Both have a
// derivative, and save nothing for it. All ranks make each call.
namespace tandem::detail {

/// Throws unless the members of each group have the same shapes and options, and those suit
/// `split`.
void check_split(const Heads& parts, const nn::AttentionOptions& options,
                 const SequenceSplit& split);

/// From all heads of this rank's positions to its share of the heads at all positions, without the
/// padding. Key heads are repeated as often as it takes to share them out.
Heads to_whole_rows(const Heads& parts, const SequenceSplit& split);

/// The way back, for attention's result. It is laid out token by token, and 0 in the padding.
at::Tensor to_parts(const at::Tensor& whole_rows, const SequenceSplit& split);

}  // namespace tandem::detail
