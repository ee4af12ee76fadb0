#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "models/decoder_weights.h"
#include "tandem/models/decoder_config.h"

namespace tandem {
struct SequenceSplit;
}

// The decoder's forward, written once, as templates over a table of operations. decoder.cpp runs
// them on tensors, with plain or fused layers, and costs.cpp on the planner's symbols. A table has
// the types `Tensor` and `Affine`, and the operations used here.
namespace tandem::models {

/// Whether layer `number` has a window.
bool is_sliding(const DecoderConfig& config, std::int64_t number);
/// How many elements of a head are rotated.
std::int64_t rotary_size(const DecoderConfig& config);

/// Where a micro-batch's tokens stand.
template <typename Tensor>
struct Positions {
  /// Of [length, rotary size], with the batch in front if its rows have different documents.
  Tensor cos;
  Tensor sin;
  /// As `MicroBatch::documents`.
  std::vector<std::int64_t> documents;
  /// Null for whole rows. Otherwise the tables are those of this rank's part. It lasts for one
  /// call.
  const SequenceSplit* split = nullptr;
};

/// The result of a block, or of its feed-forward layer.
template <typename Tensor>
struct Routed {
  Tensor output;
  /// Undefined in a dense block.
  Tensor router_logits;
};

/// An RMS norm that multiplies by `offset + gain`.
template <typename Tensor>
struct Norm {
  Tensor gain;
  double eps = 0;
  double offset = 0;
};

/// How one layer's projections become heads, and attend.
template <typename Tensor>
struct Heads {
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  std::int64_t size = 0;
  /// The two norms count unless this is `kNone`.
  QkNorm norm = QkNorm::kNone;
  Norm<Tensor> query_norm;
  Norm<Tensor> key_norm;
  bool rotates = true;
  /// 0 for none.
  std::int64_t window = 0;
  std::optional<double> scale;
};

template <typename Tensor>
Norm<Tensor> norm_with(const DecoderConfig& config, const Tensor& gain) {
  return {gain, config.rms_norm_eps, config.gain_offset};
}

template <typename Table, typename Tensor>
Tensor scaled(const Tensor& x, double factor) {
  return factor == 1 ? x : Table::scale(x, factor);
}

// `std::exchange` lets go of a tensor as soon as it has been read, which lowers the peak of memory.

/// The residual stream `x + added`, and the results of the branch's first layers on it.
template <typename Table, typename Branch, typename Tensor = typename Table::Tensor>
auto enter_branch(const DecoderConfig& config, const Branch& branch, const Tensor& x,
                  Tensor added) {
  using Result = std::pair<Tensor, decltype(Table::joined_linear(x, branch.inputs))>;
  if (branch.gain_before.defined()) {
    auto [stream, projected] = Table::add_norm_linear(
        x, std::exchange(added, {}), norm_with(config, branch.gain_before), branch.inputs);
    return Result(std::move(stream), std::move(projected));
  }
  const auto stream = added.defined() ? Table::add(std::exchange(added, {}), x) : x;
  return Result(stream, Table::joined_linear(stream, branch.inputs));
}

/// What the branch adds to the stream, from the result of its last layer.
template <typename Table, typename Branch, typename Tensor = typename Table::Tensor>
Tensor leave_branch(const DecoderConfig& config, const Branch& branch, Tensor result) {
  if (branch.gain_after.defined())
    result = Table::rms_norm(result, norm_with(config, branch.gain_after));
  return scaled<Table>(result, config.residual_multiplier);
}

/// The residual stream, and what attention adds to it.
template <typename Table, typename Tensor = typename Table::Tensor>
std::array<Tensor, 2> attention_branch(const DecoderConfig& config, std::int64_t number,
                                       const BlockWeights<typename Table::Affine>& weights,
                                       const Tensor& x, const Positions<Tensor>& positions) {
  const Heads<Tensor> heads = {
      .queries = config.num_attention_heads,
      .keys = config.num_key_value_heads,
      .size = config.head_dim,
      .norm = config.qk_norm,
      .query_norm = norm_with(config, weights.query_gain),
      .key_norm = norm_with(config, weights.key_gain),
      .rotates = config.rope_layers.empty() || config.rope_layers[number],
      .window = is_sliding(config, number) ? config.sliding_window.value_or(0) : 0,
      .scale = config.attention_multiplier};
  const auto& branch = weights.attention;
  auto [stream, projected] = enter_branch<Table>(config, branch, x, Tensor());
  const auto [query, key, value] =
      Table::rotary_heads(std::exchange(projected, {}), positions, heads);
  const auto mixed = Table::attention(query, key, value, positions, heads);
  return {stream, leave_branch<Table>(config, branch, Table::linear(mixed, branch.output))};
}

/// The residual stream `x + added`, and the result of the feed-forward layer on it.
template <typename Table, typename Tensor = typename Table::Tensor>
std::pair<Tensor, Routed<Tensor>> feed_forward(const DecoderConfig& config,
                                               const BlockWeights<typename Table::Affine>& weights,
                                               const Tensor& x, Tensor added) {
  const auto& branch = weights.feed_forward;
  if (weights.sparse) {
    return Table::add_norm_experts(x, std::exchange(added, {}),
                                   norm_with(config, branch.gain_before), *weights.sparse, config);
  }
  const auto [stream, gate_and_up] =
      enter_branch<Table>(config, branch, x, std::exchange(added, {}));
  return {stream, {.output = Table::gated_linear(gate_and_up, config.hidden_act, branch.output)}};
}

template <typename Table, typename Tensor = typename Table::Tensor>
Routed<Tensor> block_forward(const DecoderConfig& config, std::int64_t number,
                             const BlockWeights<typename Table::Affine>& weights, const Tensor& x,
                             const Positions<Tensor>& positions) {
  auto [input, attended] = attention_branch<Table>(config, number, weights, x, positions);
  auto [stream, result] = feed_forward<Table>(config, weights, input, std::exchange(attended, {}));
  result.output = Table::add(
      leave_branch<Table>(config, weights.feed_forward, std::exchange(result.output, {})), stream);
  return result;
}

/// What the head reads, for each micro-batch of tokens. All go through a block before the next, by
/// `call_block(number, i, x, positions)` for micro-batch `i`. `positions_for(i, rope)` makes its
/// positions, and `call_embedding(ids, forward)` runs `forward(ids)` where the embedding can be
/// read.
template <typename Table, typename Tensor, typename PositionsFor, typename CallEmbedding,
          typename CallBlock>
std::vector<Tensor> decoder_forward(const DecoderConfig& config,
                                    const RootWeights<typename Table::Affine>& weights,
                                    const std::vector<Tensor>& batches,
                                    const PositionsFor& positions_for,
                                    const CallEmbedding& call_embedding,
                                    const CallBlock& call_block) {
  const auto embed = [&](const Tensor& ids) {
    return Table::embedding(weights.embedding, ids, config.pad_token_id.value_or(-1));
  };
  const Rope rope = {config.rope_theta, config.rope_scaling};
  std::vector<Tensor> states;
  std::vector<Positions<Tensor>> full;
  std::vector<Positions<Tensor>> sliding;
  for (std::size_t i = 0; i < batches.size(); ++i) {
    states.push_back(scaled<Table>(call_embedding(batches[i], embed), config.embedding_multiplier));
    full.push_back(positions_for(i, rope));
    sliding.push_back(config.sliding_rope ? positions_for(i, *config.sliding_rope) : full.back());
  }
  for (std::int64_t block = 0; block < config.num_hidden_layers; ++block) {
    const auto& positions = is_sliding(config, block) ? sliding : full;
    for (std::size_t i = 0; i < states.size(); ++i)
      states[i] = call_block(block, i, states[i], positions[i]);
  }
  // The head has no bias, so scaling what it reads scales the logits, which are many more.
  for (auto& x : states) {
    x = Table::rms_norm(x, norm_with(config, weights.gain));
    x = scaled<Table>(x, 1 / config.logits_scaling);
  }
  return states;
}

/// The table of plain layers: what the fused ones compute, from libtorch's own `Operations`. The
/// results of several layers stay separate tensors.
template <typename Operations>
struct PlainLayers : Operations {
  using Tensor = typename Operations::Tensor;
  using Affine = typename Operations::Affine;
  using Projected = std::vector<Tensor>;

  static Projected joined_linear(const Tensor& x, const std::vector<Affine>& layers) {
    Projected results;
    for (const auto& layer : layers) results.push_back(Operations::linear(x, layer));
    return results;
  }

  static std::pair<Tensor, Projected> add_norm_linear(const Tensor& x, const Tensor& branch,
                                                      const Norm<Tensor>& norm,
                                                      const std::vector<Affine>& layers) {
    const auto stream = branch.defined() ? Operations::add(x, branch) : x;
    return {stream, joined_linear(Operations::rms_norm(stream, norm), layers)};
  }

  static std::pair<Tensor, Routed<Tensor>> add_norm_experts(const Tensor& x, const Tensor& branch,
                                                            const Norm<Tensor>& norm,
                                                            const SparseWeights<Tensor>& weights,
                                                            const DecoderConfig& config) {
    const auto stream = Operations::add(x, branch);
    return {stream, Operations::experts(Operations::rms_norm(stream, norm), weights, config)};
  }

  static std::array<Tensor, 3> rotary_heads(Projected projected, const Positions<Tensor>& positions,
                                            const Heads<Tensor>& heads) {
    if (projected.size() == 1)
      projected = Operations::split(projected[0], {heads.queries, heads.keys, heads.keys});
    for (const int i : {0, 1}) {
      const auto& norm = i == 0 ? heads.query_norm : heads.key_norm;
      auto& x = projected[i];
      if (heads.norm == QkNorm::kProjection) x = Operations::rms_norm(x, norm);
      x = Operations::split_heads(x, heads.size);
      if (heads.norm == QkNorm::kHead) x = Operations::rms_norm(x, norm);
      if (heads.rotates) x = Operations::rotary(x, positions.cos, positions.sin);
    }
    return {projected[0], projected[1], Operations::split_heads(projected[2], heads.size)};
  }

  static Tensor gated_linear(Projected gate_and_up, Activation activation, const Affine& layer) {
    if (gate_and_up.size() == 1) gate_and_up = Operations::split(gate_and_up[0], {1, 1});
    return Operations::linear(
        Operations::multiply(Operations::activate(gate_and_up[0], activation), gate_and_up[1]),
        layer);
  }
};

}  // namespace tandem::models
