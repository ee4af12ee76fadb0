#pragma once

#include <torch/nn/cloneable.h>
#include <torch/nn/pimpl.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "tandem/sequence_split.h"

// A mixture of experts, and its auxiliary loss. What tandem/nn.h says of all fast layers holds.
//
// Where an engine has shared the experts out (tandem/expert_weights.h), all ranks make each call
// of the layer and of its backward, in one order, though any may bring no tokens. Otherwise the
// layer is local.
namespace tandem::nn {

struct ExpertWeights {
  /// [experts, width]
  at::Tensor router;
  /// [experts, 2 * inner width, width], the gate's rows first.
  at::Tensor gate_up;
  /// [experts, width, inner width]
  at::Tensor down;
};

struct ExpertOptions {
  /// How many experts each token goes to. Of equal logits, the lower expert's wins.
  std::int64_t top_k = 2;
  /// Whether the chosen experts' probabilities are divided by their sum.
  bool normalizes = true;
  /// `gelu(gate, "tanh")` in place of silu.
  bool gelu = false;
};

struct ExpertResult {
  /// Shaped like the input.
  at::Tensor output;
  /// The same with experts for the last dimension, for `AuxiliaryLoss`. Do not edit it in place.
  at::Tensor router_logits;
  /// Only from `add_norm_experts`.
  at::Tensor stream;
};

/// For each token of `x`, the sum of its chosen experts' gated feed-forward layers, weighted by the
/// router's softmax. No token is dropped, and each run gives the same bits.
///
/// With all experts on this rank, fewer than 1024 of them, and bf16 on sm_90 or sm_100, the host
/// never waits for the device. Otherwise it waits in forward, for the counts of tokens.
ExpertResult experts(const at::Tensor& x, const ExpertWeights& weights,
                     const ExpertOptions& options = {});
/// The residual stream `x + branch`, and `experts` of its `rms_norm`, which is not saved. The
/// stream and `branch` are as for `add_norm_linear`.
ExpertResult add_norm_experts(const at::Tensor& x, const at::Tensor& branch, const at::Tensor& gain,
                              double eps, const ExpertWeights& weights,
                              const ExpertOptions& options = {}, double gain_offset = 0);
/// `experts` from libtorch's own operations, one expert after another. The host waits.
ExpertResult plain_experts(const at::Tensor& x, const ExpertWeights& weights,
                           const ExpertOptions& options = {});

/// The sequences in a micro-batch of [rows, length].
struct Sequences {
  /// [rows, length] on the logits' device, of this rank's part if they are split: 0 for padding.
  /// Undefined for none, but for what lies past the end of split rows.
  at::Tensor mask;
  /// As `AttentionOptions::documents`, of the whole rows. Empty makes each row one sequence.
  std::vector<std::int64_t> documents;
  std::optional<SequenceSplit> split;
};

/// The load-balancing loss of one micro-batch. A sequence's loss is transformers'
/// `load_balancing_loss_func` of that sequence alone, which pools all layers; even routing gives
/// `top_k`. So it does not depend on how sequences are put into batches or split over ranks. The
/// host never waits for it.
class AuxiliaryLoss {
 public:
  explicit AuxiliaryLoss(std::int64_t top_k, Sequences sequences = {});

  /// Counts one layer's logits, of [rows, length, experts]. Call it outside any unit that may be
  /// recomputed, and best before the next layer, so that backward holds one layer's gradient.
  void add(const at::Tensor& router_logits);

  /// The sum over tokens of `scales` times the loss of the token's sequence, as a scalar in fp32 or
  /// wider. `scales` are [rows, length] of any dtype, such as `targets != -100`, and get no
  /// gradient; undefined ones are 1. Those of padding do not count.
  ///
  /// With a split, all ranks call it, and each gets its share: the shares add up to that sum.
  at::Tensor sum(const at::Tensor& scales = {}) const;
  /// [layers, experts] in int64: how many of this rank's tokens chose each expert, without padding.
  at::Tensor load() const;

 private:
  struct Tiles;

  std::int64_t top_k_;
  Sequences sequences_;
  std::shared_ptr<const Tiles> tiles_;
  /// Sums for each tile of tokens and each expert: the first over all layers, the second for each.
  at::Tensor probabilities_;
  std::vector<at::Tensor> counts_;
};

/// `experts`, with the parameters `gate.weight`, `experts.gate_up_proj` and `experts.down_proj` as
/// in transformers. They are drawn as `torch::nn::Linear`'s are, and marked for
/// `EngineOptions::expert_size` and for Muon. They are never in FP8.
class ExpertsImpl : public torch::nn::Cloneable<ExpertsImpl> {
 public:
  ExpertsImpl(std::int64_t width, std::int64_t inner_width, std::int64_t count,
              const ExpertOptions& options = {});
  void reset() override;
  /// The output, and the router's logits.
  std::tuple<at::Tensor, at::Tensor> forward(const at::Tensor& x);

  ExpertWeights weights() const;

 private:
  std::int64_t width_;
  std::int64_t inner_width_;
  std::int64_t count_;
  ExpertOptions options_;
};
TORCH_MODULE(Experts);

}  // namespace tandem::nn
