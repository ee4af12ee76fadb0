#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

// What `tandem::Muon` is told of single parameters, before `shard` or `attach` takes them. Other
// optimizers ignore it. The calls are local, but all ranks make the same ones.
namespace tandem {

/// Declares that `weight` is several matrices, one below the other, with these numbers of rows.
/// Muon then orthogonalises each on its own. The weight is [rows, columns], or a stack of
/// [count, rows, columns] whose members are all cut in this way.
///
/// It replaces an earlier mark. Throws if an engine has the weight already.
void mark_joined(const at::Tensor& weight, const std::vector<std::int64_t>& row_counts);

/// Leaves `weight` to AdamW although it is a matrix of a unit, as is right for an embedding or a
/// head. The weight of a `torch::nn::Embedding` or `EmbeddingBag` needs no mark. Throws if an
/// engine has the weight already.
void mark_embedding(const at::Tensor& weight);

}  // namespace tandem
