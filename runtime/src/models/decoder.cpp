#include "tandem/models/decoder.h"

#include <torch/types.h>
#include <torch/utils.h>

#include <cstddef>
#include <functional>
#include <span>
#include <string_view>
#include <utility>

#include "device/upload.h"
#include "engine/engine_state.h"
#include "engine/weight_call.h"
#include "io/text.h"
#include "models/block_placement.h"
#include "models/decoder_forward.h"
#include "models/embedding_units.h"
#include "models/parameter_maker.h"
#include "models/rotary.h"
#include "models/tensor_tables.h"
#include "models/tuner.h"
#include "tandem/fp8.h"
#include "tandem/nn.h"
#include "tandem/weights.h"
#include "trace/engine_job.h"

namespace tandem::models {
namespace {

using at::Tensor;
using torch::nn::Module;

class DecoderBlock : public Module {
 public:
  DecoderBlock(const DecoderConfig& config, std::int64_t number, at::Device device, Layers layers)
      : Module("DecoderBlock"), config_(config), number_(number), layers_(layers) {
    ParameterMaker make(*this, config, device);
    weights_ = make_block_weights<nn::Affine>(config, make);
    if (layers == Layers::kPlain) return;
    for (const auto& joined : product_weights(weights_)) allow_fp8(joined);
  }

  // The engine finds a unit's tensors among its arguments, but not inside a struct.
  Tensor forward(const Tensor& x, const Tensor& cos, const Tensor& sin,
                 const std::vector<std::int64_t>& documents) {
    return with_table(layers_, [&]<typename Table>(Table) {
      return block_forward<Table>(config_, number_, weights_, x,
                                  Positions<Tensor>{cos, sin, documents});
    });
  }

 private:
  DecoderConfig config_;
  std::int64_t number_;
  Layers layers_;
  BlockWeights<nn::Affine> weights_;
};

void check_micro_batch_tokens(const MicroBatch& batch) {
  const auto& tokens = batch.tokens;
  if (!tokens.defined()) throw Error("[Decoder] the tokens are undefined");
  if (tokens.dim() != 2)
    throw Error("[Decoder] the tokens are ", tokens.sizes(), "; they must be [batch, length]");
  if (batch.documents.empty()) return;
  std::int64_t filled = 0;
  bool fits = true;
  for (const auto length : batch.documents) {
    fits = fits && length >= 1 && filled < tokens.numel() &&
           length <= tokens.size(1) - (filled % tokens.size(1));
    if (fits) filled += length;
  }
  if (!fits || filled != tokens.numel()) {
    throw Error(
        "[Decoder] documents of ", at::IntArrayRef(batch.documents),
        " tokens do not fill the rows of ", tokens.sizes(),
        "; each needs 1 or more and must end in its row, so make any padding a document too");
  }
}

void check_micro_batch(const MicroBatch& batch) {
  const auto& tokens = batch.tokens;
  const auto& weights = batch.weights;
  if (!tokens.defined() || !batch.targets.defined() || !weights.defined())
    throw Error("[Decoder] a micro-batch needs tokens, targets and weights, but one is undefined");
  const bool is_packed = !batch.documents.empty();
  if (batch.targets.sizes() != tokens.sizes() || weights.dim() != 1 || tokens.dim() != 2 ||
      (weights.size(0) != tokens.size(0) &&
       (!is_packed || weights.size(0) != std::ssize(batch.documents)))) {
    throw Error("[Decoder] tokens, targets and weights are ", tokens.sizes(), ", ",
                batch.targets.sizes(), " and ", weights.sizes(),
                "; they must be [batch, length], the same, and [batch]",
                is_packed ? " or [documents]" : "");
  }
  check_micro_batch_tokens(batch);
}

// Whether the embedding and the head become units of `engine`, which may be null.
bool shards_embeddings(const Engine* engine, const DecoderConfig& config, const Tuner& tuner,
                       EmbeddingUnits choice) {
  if (engine == nullptr) return false;
  check_embedding_units(config, choice);
  const auto job = detail::engine_job(engine->options(), engine->state().world().size());
  return makes_embedding_units(config, tuner.tuned(), choice, job);
}

void check_layers(const Engine* engine, Layers layers) {
  if (engine != nullptr && engine->options().fp8 && layers == Layers::kPlain) {
    throw Error(
        "[Decoder] the engine has the option fp8, but plain layers are libtorch's own, which "
        "cannot run in FP8; use the fused layers, or bf16");
  }
}

// A multimodal checkpoint has the text model below one of these.
std::string without_language_model(const std::string& stored) {
  for (const std::string_view outer : {"language_model.", "model.language_model."}) {
    if (!stored.starts_with(outer)) continue;
    const auto inner = stored.substr(outer.size());
    return inner.starts_with("model.") || inner.starts_with("lm_head.") ? inner : "model." + inner;
  }
  return stored;
}

bool is_for_vision(std::string_view stored) {
  constexpr std::string_view kModel = "model.";
  if (stored.starts_with(kModel)) stored.remove_prefix(kModel.size());
  return stored.starts_with("vision_tower.") || stored.starts_with("multi_modal_projector.");
}

}  // namespace

struct DecoderImpl::Parts {
  using BlockCall = Tensor(const Tensor& x, const Tensor& cos, const Tensor& sin,
                           const std::vector<std::int64_t>& documents);

  Parts(Module& model, const DecoderConfig& description, at::Device device, Layers table,
        const Tuning& choice, const BlockPlacement& placement, EmbeddingUnits embedding_units)
      : config(description), layers(table), tuning(choice) {
    check_layers(placement.engine, layers);
    const Tuner tuner(config, tuning);
    has_embedding_units = shards_embeddings(placement.engine, config, tuner, embedding_units);
    ParameterMaker make(model, config, device);
    if (has_embedding_units) make.make_units(*placement.engine, tuner);
    root =
        make_decoder_weights<nn::Affine>(config, make, [&](const char* list, std::int64_t number) {
          auto block = std::make_shared<DecoderBlock>(config, number, device, layers);
          tuner.tune_unit(*block, detail::concat(list, ".", number));
          blocks.push_back(placement.add<BlockCall>(make.module(list), std::move(block), number));
        });
    tuner.tune_rest(model);
    rotary.emplace_back(Rope{config.rope_theta, config.rope_scaling}, rotary_size(config), device);
    if (config.sliding_rope) rotary.emplace_back(*config.sliding_rope, rotary_size(config), device);
  }

  std::vector<Tensor> hidden(const std::vector<MicroBatch>& batches) const {
    std::vector<Tensor> tokens;
    for (const auto& batch : batches) {
      check_micro_batch_tokens(batch);
      tokens.push_back(batch.tokens);
    }
    const auto dtype = root.embedding.scalar_type();
    const auto positions_for = [&](std::size_t i, const Rope& rope) {
      const auto& tables = config.sliding_rope == rope ? rotary.back() : rotary.front();
      return tables.positions(tokens[i], batches[i].documents, dtype);
    };
    const auto call_embedding = [&](const Tensor& ids, const auto& embed) {
      return detail::call_with_weight(root.embedding, {ids}, [&] { return embed(ids); });
    };
    const auto call_block = [&](std::int64_t number, const Tensor& x,
                                const Positions<Tensor>& positions) {
      return blocks[number](x, positions.cos, positions.sin, positions.documents);
    };
    // Gemma was trained with its multiplier rounded to the weights' dtype.
    auto rounded = config;
    if (config.embedding_multiplier != 1) {
      rounded.embedding_multiplier =
          torch::scalar_tensor(config.embedding_multiplier, dtype).item<double>();
    }
    return with_table(layers, [&]<typename Table>(Table) {
      return decoder_forward<Table>(rounded, root, tokens, positions_for, call_embedding,
                                    call_block);
    });
  }

  double soft_cap() const { return config.final_logit_softcapping.value_or(0); }

  DecoderConfig config;
  Layers layers;
  Tuning tuning;
  bool has_embedding_units = false;
  RootWeights<nn::Affine> root;
  std::vector<std::function<BlockCall>> blocks;
  /// The model's, and then those of `sliding_rope`.
  std::vector<RotaryTables> rotary;
};

Tensor target_weights(const MicroBatch& batch) {
  check_micro_batch(batch);
  if (batch.weights.size(0) == batch.tokens.size(0)) return batch.weights.unsqueeze(1);
  const auto lengths =
      detail::upload(std::as_bytes(std::span(batch.documents)), batch.weights.device());
  return batch.weights.repeat_interleave(lengths.view(at::kLong), 0, batch.tokens.numel())
      .view(batch.tokens.sizes());
}

DecoderImpl::DecoderImpl(const DecoderConfig& config, at::Device device, Layers layers,
                         const Tuning& tuning)
    : parts_(std::make_shared<Parts>(*this, config, device, layers, tuning, BlockPlacement(),
                                     EmbeddingUnits::kNever)) {}

DecoderImpl::DecoderImpl(const DecoderConfig& config, Engine& engine, Layers layers,
                         std::int64_t recompute, const Tuning& tuning,
                         EmbeddingUnits embedding_units)
    : parts_(std::make_shared<Parts>(*this, config, engine.device(), layers, tuning,
                                     BlockPlacement{&engine, recompute}, embedding_units)) {}

const DecoderConfig& DecoderImpl::config() const { return parts_->config; }

const Tuning& DecoderImpl::tuning() const { return parts_->tuning; }

bool DecoderImpl::has_embedding_units() const { return parts_->has_embedding_units; }

Tensor DecoderImpl::forward(const Tensor& tokens) {
  return LibtorchOperations::logits(hidden({tokens})[0], parts_->root.head, parts_->soft_cap());
}

std::vector<Tensor> DecoderImpl::hidden(const std::vector<Tensor>& batches) {
  std::vector<MicroBatch> whole_rows;
  whole_rows.reserve(batches.size());
  for (const auto& tokens : batches) whole_rows.push_back({.tokens = tokens});
  return parts_->hidden(whole_rows);
}

Tensor DecoderImpl::packed_hidden(const MicroBatch& batch) { return parts_->hidden({batch})[0]; }

Tensor DecoderImpl::losses(const Tensor& hidden_states, const Tensor& targets) {
  return with_table(parts_->layers, [&]<typename Table>(Table) {
    return Table::linear_cross_entropy(hidden_states, parts_->root.head, targets,
                                       {.soft_cap = parts_->soft_cap()});
  });
}

Tensor DecoderImpl::add_losses(nn::DeferredLoss& loss, const std::vector<MicroBatch>& batches) {
  if (batches.empty()) throw Error("[Decoder] there are no micro-batches; pass one or more");
  for (const auto& batch : batches) check_micro_batch(batch);
  auto states = parts_->hidden(batches);
  auto count = torch::zeros({}, batches.front().weights.options().dtype(torch::kDouble));
  for (std::size_t i = 0; i < batches.size(); ++i) {
    const auto& targets = batches[i].targets;
    const auto scales = target_weights(batches[i]);
    const nn::CrossEntropyOptions options = {.soft_cap = parts_->soft_cap(),
                                             .counted_targets = batches[i].counted_targets};
    with_table(parts_->layers, [&]<typename Table>(Table) {
      Table::add_loss(loss, std::exchange(states[i], {}), parts_->root.head, targets, scales,
                      options);
    });
    count.add_(((targets >= 0) * scales).sum());
  }
  return count;
}

Decoder build_decoder(Engine& engine, const DecoderConfig& config, const DecoderOptions& options) {
  torch::manual_seed(options.seed);
  Decoder model(config, engine, options.layers, options.recompute, options.tuning,
                options.embedding_units);
  engine.attach(*model);
  return model;
}

void load_weights(Engine& engine, const ModelSource& source) {
  if (!source.weights) return;
  ImportOptions options;
  options.ignore = [&](const std::string& name) {
    // Older files store the rotary table, which follows from the configuration.
    return name.ends_with("rotary_emb.inv_freq") || (source.is_multimodal && is_for_vision(name));
  };
  if (source.is_multimodal) options.rename = without_language_model;
  import_weights(engine, *source.weights, options);
}

}  // namespace tandem::models
