#pragma once

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tandem/models/decoder_config.h"
#include "tandem/models/model_source.h"
#include "tandem/sequence_split.h"

namespace tandem {
class Batch;
class DataLoader;
class Engine;
class Step;
class World;
}  // namespace tandem

namespace tandem::nn {
class DeferredLoss;
}

namespace tandem::models {

struct DecoderOptions {
  /// Of the random weights. `build_decoder` gives it to `torch::manual_seed`.
  std::int64_t seed = 0;
  /// How many of the first blocks are recomputed.
  std::int64_t recompute = 0;
  Layers layers = Layers::kFused;
  /// Adapters leave the other weights' random values as they are without them.
  Tuning tuning;
  EmbeddingUnits embedding_units = EmbeddingUnits::kAuto;
};

/// Tokens and their targets, as [batch, length]. A target of -100 has no loss.
struct MicroBatch {
  at::Tensor tokens;
  at::Tensor targets;
  /// Of each row, or of each of the `documents`.
  at::Tensor weights;
  /// The lengths of the documents that fill the rows, row after row. Each gives the results that it
  /// would give alone: its positions start at 0, and it sees no other. Empty makes each row one.
  std::vector<std::int64_t> documents;
  /// At least the number of targets that are not -100, if the host knows it. A GPU then makes
  /// logits for only so many tokens.
  std::optional<std::int64_t> counted_targets;
  /// Each row's tokens before its padding, as int64 of [batch]. Undefined if there is none. Padding
  /// is left out of the auxiliary loss and of the experts' load.
  at::Tensor lengths;
  /// With this, `tokens`, `targets` and `counted_targets` are of this rank's part of the rows. The
  /// other fields are of the whole rows, and the same on all ranks of the group.
  std::optional<SequenceSplit> split;
};

/// How a sparse decoder has routed its tokens, over all ranks. Each is one double on the device.
struct RoutingMetrics {
  /// Without its coefficient: the mean over the counted targets of their sequences' values.
  /// Undefined if the coefficient is 0.
  at::Tensor aux_loss;
  /// The most and the fewest tokens of any expert of any layer, divided by the mean. Padding and
  /// sequences of weight 0 do not count.
  at::Tensor expert_load_max;
  at::Tensor expert_load_min;
};

/// The fields "tokens" and "targets" of a loader's batch, packed or not. Local.
MicroBatch micro_batch_of(const Batch& batch);

/// The weight of each target of `batch`, as [batch, length] or [batch, 1]. Local.
at::Tensor target_weights(const MicroBatch& batch);

/// A decoder-only transformer, with Hugging Face's parameter names. If it is sharded, all ranks
/// make the calls that run its blocks or its head.
class DecoderImpl : public torch::nn::Module {
 public:
  /// A whole model with random weights. Local.
  DecoderImpl(const DecoderConfig& config, at::Device device, Layers layers = Layers::kFused,
              const Tuning& tuning = {});
  /// Makes each block a unit as soon as it is built, and leaves `engine.attach` to the caller. The
  /// first `recompute` blocks are recomputed. All ranks call it.
  DecoderImpl(const DecoderConfig& config, Engine& engine, Layers layers = Layers::kFused,
              std::int64_t recompute = 0, const Tuning& tuning = {},
              EmbeddingUnits embedding_units = EmbeddingUnits::kAuto);

  /// The logits, [batch, length, vocabulary], for tokens of shape [batch, length].
  at::Tensor forward(const at::Tensor& tokens);
  /// What the head reads, for each of several micro-batches of tokens. They go layer by layer.
  std::vector<at::Tensor> hidden(const std::vector<at::Tensor>& batches);
  /// The same for one micro-batch with its `documents` and `split`. Its targets and weights are not
  /// read.
  at::Tensor packed_hidden(const MicroBatch& batch);
  /// The cross-entropy of each target, in fp32. Local, unless `has_embedding_units`.
  at::Tensor losses(const at::Tensor& hidden_states, const at::Tensor& targets);
  /// Adds the weighted cross-entropies of micro-batches, which go layer by layer. Returns the
  /// weighted count of their targets, for `loss.backward(engine, count)`.
  ///
  /// A sparse model also adds the gradient of the auxiliary loss, but not its value. Each row or
  /// document has its own, which is transformers' `load_balancing_loss_func` of it alone, and which
  /// counts once for each of its targets.
  at::Tensor add_losses(nn::DeferredLoss& loss, const std::vector<MicroBatch>& batches);
  /// Of all that `add_losses` has run with gradients since the last call, so call it once in each
  /// step. Nothing for a dense model. It waits for no device. All ranks call it.
  std::optional<RoutingMetrics> take_routing_metrics(World& world);

  /// Replaces the configuration's `router_aux_loss_coef`; 0 turns the auxiliary loss off. A dense
  /// model refuses any other value. All ranks set the same.
  void set_aux_loss_coef(double coefficient);

  /// These four are local.
  double aux_loss_coef() const;
  const DecoderConfig& config() const;
  const Tuning& tuning() const;
  /// Whether the embedding and the head are units.
  bool has_embedding_units() const;

 private:
  struct Parts;
  std::shared_ptr<Parts> parts_;
};
TORCH_MODULE(Decoder);

/// Seeds libtorch, builds the model a block at a time, and attaches it. All ranks call it.
Decoder build_decoder(Engine& engine, const DecoderConfig& config,
                      const DecoderOptions& options = {});

/// Loads the weights that the model starts from, if it has any. Adapters stay as they are. All
/// ranks call it.
void load_weights(Engine& engine, const ModelSource& source);

/// Adds the gradients of micro-batches that go through the model layer by layer. All ranks call it.
void accumulate(Engine& engine, Decoder& model, const std::vector<MicroBatch>& batches);
/// The same for a loader's step, with the fields "tokens" and "targets". Unless `by_layer`, each
/// micro-batch has a backward of its own.
void accumulate(Engine& engine, Decoder& model, Step& step, bool by_layer = false);

/// The mean loss per counted token over one loop of `loader`, from its start. All ranks call it.
double validation_loss(World& world, Decoder& model, DataLoader& loader);

/// For a model whose tokens are bytes: samples `count` of them after a newline, each from the
/// `context` before it. Those that a terminal might act on are replaced. All ranks call it.
std::string generate(Decoder& model, at::Device device, std::int64_t context, int count);

}  // namespace tandem::models
