#pragma once

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "tandem/models/decoder_config.h"
#include "tandem/models/model_source.h"

namespace tandem {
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
};

/// Tokens and their targets, as [batch, length]. A target of -100 has no loss.
struct MicroBatch {
  at::Tensor tokens;
  at::Tensor targets;
  /// Of each sequence.
  at::Tensor weights;
};

/// A decoder-only transformer, with Hugging Face's parameter names. If it is sharded, all ranks
/// make the calls that run its blocks.
class DecoderImpl : public torch::nn::Module {
 public:
  /// A whole model with random weights. Local.
  DecoderImpl(const DecoderConfig& config, at::Device device, Layers layers = Layers::kFused);
  /// Makes each block a unit as soon as it is built, and leaves `engine.attach` to the caller. The
  /// first `recompute` are recomputed. All ranks call it.
  DecoderImpl(const DecoderConfig& config, Engine& engine, Layers layers = Layers::kFused,
              std::int64_t recompute = 0);

  /// The logits, [batch, length, vocabulary], for tokens of shape [batch, length].
  at::Tensor forward(const at::Tensor& tokens);
  /// What the head reads, for each of several micro-batches of tokens. They go layer by layer.
  std::vector<at::Tensor> hidden(const std::vector<at::Tensor>& batches);
  /// The cross-entropy of each target, in fp32. Local.
  at::Tensor losses(const at::Tensor& hidden_states, const at::Tensor& targets);
  /// Adds the weighted cross-entropies of micro-batches, which go layer by layer. Returns the
  /// weighted count of their targets, for `loss.backward(engine, count)`.
  at::Tensor add_losses(nn::DeferredLoss& loss, const std::vector<MicroBatch>& batches);

  /// Local.
  const DecoderConfig& config() const;

 private:
  struct Parts;
  std::shared_ptr<Parts> parts_;
};
TORCH_MODULE(Decoder);

/// Seeds libtorch, builds the model a block at a time, and attaches it. All ranks call it.
Decoder build_decoder(Engine& engine, const DecoderConfig& config,
                      const DecoderOptions& options = {});

/// Loads the weights that the model starts from, if it has any. All ranks call it.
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
