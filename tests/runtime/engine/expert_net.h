#pragma once

#include <functional>

#include "support/twins.h"

// Stacked experts from libtorch's own operations and the public all-to-all, without a router.
namespace tandem::test {

/// Any expert size divides it.
inline std::int64_t expert_count() { return std::int64_t{2} * world().size(); }
/// The number of the first expert that `weight` holds on this rank.
std::int64_t first_expert(const Tensor& weight);

/// Adds the parameters "experts" and "expert_bias".
void add_experts(LayerImpl& layer);
/// Sends every row to all of them, or to those that the flags in `active` name, and adds up their
/// results. On a rank without an active one, the parameters get no gradient.
Tensor mix_experts(LayerImpl& layer, const Tensor& x, const Tensor& active = {});
/// `dense`, and then that. A second input is `active`.
Layer expert_layer();

/// Units with and without experts, and a root with.
void with_experts(Net& net);
Tensor experts_loss(Net& net);
void through_experts(const Pass& pass);

/// Runs `test` with `options` in each shard size, and each expert size from `least` on.
void for_expert_sizes(EngineOptions options, const std::function<void(const EngineOptions&)>& test,
                      int least = 2);

}  // namespace tandem::test
