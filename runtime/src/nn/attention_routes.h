#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "tandem/nn.h"

// The ways to compute attention with libtorch. All go through autograd. Their options have a
// scale, and no window or documents that mask nothing.
namespace tandem::detail {

struct Heads {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
};

struct AttentionRoute {
  const char* name;
  at::Tensor (*run)(const Heads& heads, const nn::AttentionOptions& options);
  bool takes_masks;

  /// Throws unless it gives the result and gradients of a dense mask in fp64, but for rounding, on
  /// a small input with the head size, dtype and device of `like`.
  void check(const at::Tensor& like) const;
};

/// libtorch's own choice, which is cuDNN on the GPUs where that is fastest. No window or documents.
extern const AttentionRoute kPlannedAttention;
/// FlashAttention on all documents end to end. Half precision, with heads of up to 256.
extern const AttentionRoute kPackedAttention;
/// A document at a time, and under a window a block of queries at a time, on any device. It
/// never uses cuDNN.
extern const AttentionRoute kBlockAttention;
/// The same blocks, by matrix products and a softmax.
extern const AttentionRoute kUnfusedAttention;

/// Throws, in the name of `call`, unless there are no documents or they fill the rows.
void check_documents(const char* call, const std::vector<std::int64_t>& documents,
                     std::int64_t batch, std::int64_t length);

/// Checks now each route that could be taken for heads like these on a GPU, which would otherwise
/// happen at its first use.
void check_attention_routes(const at::Tensor& like);

}  // namespace tandem::detail
