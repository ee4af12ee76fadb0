#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "tandem/group.h"

// Stacked experts, for `EngineOptions::expert_size`. The calls are local, but all ranks make the
// same ones.
namespace tandem {

/// Declares that dimension 0 of a floating-point parameter counts experts. Build it whole, with the
/// same values on every rank, and mark it before `shard` or `attach` takes it.
///
/// With an `expert_size` of N, member i of each expert group then computes with experts
/// [i·E/N, (i+1)·E/N), so the tensor is [E/N, ...] in forward. It is whole inside `Engine::edit`,
/// and slices and checkpoints count the elements of the whole. It is never in FP8.
void mark_experts(const at::Tensor& weight);

/// Whether `mark_experts` was called on it.
bool holds_experts(const at::Tensor& weight);

/// The ranks among which the experts of `weight` are shared out, and so must exchange tokens. Empty
/// while the tensor holds all of them: without an engine, with an `expert_size` of 1, and inside
/// `Engine::edit`.
std::optional<ProcessGroup> expert_group(const at::Tensor& weight);

}  // namespace tandem
