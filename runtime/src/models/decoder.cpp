#include "tandem/models/decoder.h"

#include <torch/types.h>
#include <torch/utils.h>

#include <cmath>
#include <cstddef>
#include <functional>
#include <utility>

#include "engine/engine_state.h"
#include "engine/weight_call.h"
#include "io/text.h"
#include "models/block_placement.h"
#include "models/decoder_forward.h"
#include "models/embedding_units.h"
#include "models/micro_batch.h"
#include "models/parameter_maker.h"
#include "models/rotary.h"
#include "models/routing_totals.h"
#include "models/tensor_tables.h"
#include "models/tuner.h"
#include "tandem/experts.h"
#include "tandem/fp8.h"
#include "tandem/matrices.h"
#include "tandem/nn.h"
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
    weights_ = make_block_weights<nn::Affine>(config, number, make);
    mark_joined_matrices(config, weights_, mark_joined);
    if (layers == Layers::kPlain) return;
    for (const auto& joined : product_weights(weights_)) allow_fp8(joined);
  }

  // The engine finds tensors among a unit's arguments and results, but not inside a struct. A
  // sparse block returns its router's logits too.
  std::vector<Tensor> forward(const Tensor& x, const Tensor& cos, const Tensor& sin,
                              const std::vector<std::int64_t>& documents,
                              const std::optional<SequenceSplit>& split) {
    const Positions<Tensor> positions = {cos, sin, documents, split ? &*split : nullptr};
    const auto result = with_table(layers_, [&]<typename Table>(Table) {
      return block_forward<Table>(config_, number_, weights_, x, positions);
    });
    if (!weights_.sparse) return {result.output};
    return {result.output, result.router_logits};
  }

 private:
  DecoderConfig config_;
  std::int64_t number_;
  Layers layers_;
  BlockWeights<nn::Affine> weights_;
};

// Whether the embedding and the head become units of `engine`, which may be null.
bool shards_embeddings(const Engine* engine, const DecoderConfig& config, const Tuner& tuner,
                       EmbeddingUnits choice) {
  if (engine == nullptr) return false;
  check_embedding_units(config, choice);
  const auto job = detail::engine_job(engine->options(), engine->state().world().size());
  return makes_embedding_units(config, tuner.tuned(), choice, job);
}

void check_engine(const Engine& engine, const DecoderConfig& config, Layers layers) {
  const auto& options = engine.options();
  check_parallel_sizes(config, {.ranks = engine.state().world().size(),
                                .shard_group = options.shard_size,
                                .expert_size = options.expert_size});
  if (options.fp8 && layers == Layers::kPlain) {
    throw Error(
        "[Decoder] the engine has the option fp8, but plain layers are libtorch's own, which "
        "cannot run in FP8; use the fused layers, or bf16");
  }
}

}  // namespace

struct DecoderImpl::Parts {
  using BlockCall = std::vector<Tensor>(const Tensor& x, const Tensor& cos, const Tensor& sin,
                                        const std::vector<std::int64_t>& documents,
                                        const std::optional<SequenceSplit>& split);
  /// Takes the logits of a router for the micro-batch of that index.
  using OnRouted = std::function<void(std::size_t, const Tensor&)>;

  Parts(Module& model, const DecoderConfig& description, at::Device device, Layers table,
        const Tuning& choice, const BlockPlacement& placement, EmbeddingUnits embedding_units)
      : config(description), layers(table), tuning(choice) {
    if (placement.engine != nullptr) check_engine(*placement.engine, config, layers);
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
    sparse_layers = sparse_layer_count(config);
    if (sparse_layers > 0) aux_loss_coef = config.router_aux_loss_coef;
    routing = RoutingTotals(sparse_layers * config.num_experts);
  }

  std::vector<Tensor> hidden(const std::vector<MicroBatch>& batches,
                             const OnRouted& on_routed = {}) const {
    std::vector<Tensor> tokens;
    for (const auto& batch : batches) {
      check_micro_batch_tokens(batch);
      tokens.push_back(batch.tokens);
    }
    const auto dtype = root.embedding.scalar_type();
    const auto positions_for = [&](std::size_t i, const Rope& rope) {
      const auto& tables = config.sliding_rope == rope ? rotary.back() : rotary.front();
      return tables.positions(tokens[i], batches[i].documents, dtype, batches[i].split);
    };
    const auto call_embedding = [&](const Tensor& ids, const auto& embed) {
      return detail::call_with_weight(root.embedding, {ids}, [&] { return embed(ids); });
    };
    const auto call_block = [&](std::int64_t number, std::size_t i, const Tensor& x,
                                const Positions<Tensor>& positions) {
      const auto results =
          blocks[number](x, positions.cos, positions.sin, positions.documents, batches[i].split);
      if (on_routed && is_sparse(config, number)) on_routed(i, results[1]);
      return results[0];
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

  /// Adds the gradient of a micro-batch's auxiliary loss to `loss`, and counts it for the metrics.
  /// `counted` is each target's weight, or 0 if it is ignored.
  void add_routing(nn::DeferredLoss& loss, const nn::AuxiliaryLoss& routed, const Tensor& counted) {
    routing.add_load(routed.load());
    if (aux_loss_coef == 0) return;
    const auto sum = routed.sum(counted);
    routing.add_aux_loss(sum, counted.sum());
    if (sum.requires_grad()) loss.add((sum - sum.detach()) * aux_loss_coef);
  }

  double soft_cap() const { return config.final_logit_softcapping.value_or(0); }

  DecoderConfig config;
  Layers layers;
  Tuning tuning;
  bool has_embedding_units = false;
  /// These two are 0 in a dense model.
  std::int64_t sparse_layers = 0;
  double aux_loss_coef = 0;
  RoutingTotals routing;
  RootWeights<nn::Affine> root;
  std::vector<std::function<BlockCall>> blocks;
  /// The model's, and then those of `sliding_rope`.
  std::vector<RotaryTables> rotary;
};

DecoderImpl::DecoderImpl(const DecoderConfig& config, at::Device device, Layers layers,
                         const Tuning& tuning)
    : parts_(std::make_shared<Parts>(*this, config, device, layers, tuning, BlockPlacement(),
                                     EmbeddingUnits::kNever)) {}

DecoderImpl::DecoderImpl(const DecoderConfig& config, Engine& engine, Layers layers,
                         std::int64_t recompute, const Tuning& tuning,
                         EmbeddingUnits embedding_units)
    : parts_(std::make_shared<Parts>(*this, config, engine.device(), layers, tuning,
                                     BlockPlacement{&engine, recompute}, embedding_units)) {}

double DecoderImpl::aux_loss_coef() const { return parts_->aux_loss_coef; }

void DecoderImpl::set_aux_loss_coef(double coefficient) {
  if (!(coefficient >= 0) || std::isinf(coefficient))
    throw Error("[Decoder] the auxiliary loss's coefficient is ", coefficient, "; use 0 or more");
  if (coefficient > 0 && parts_->sparse_layers == 0) {
    throw Error("[Decoder] the auxiliary loss's coefficient is ", coefficient,
                ", but the model has no experts; use 0");
  }
  parts_->aux_loss_coef = coefficient;
}

std::optional<RoutingMetrics> DecoderImpl::take_routing_metrics(World& world) {
  if (parts_->sparse_layers == 0) return std::nullopt;
  return parts_->routing.take(world, parts_->aux_loss_coef > 0);
}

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
  const bool follows_routing = parts_->sparse_layers > 0 && at::GradMode::is_enabled();
  std::vector<Tensor> weights;
  std::vector<nn::AuxiliaryLoss> routed;
  for (const auto& batch : batches) {
    weights.push_back(target_weights(batch));
    if (!follows_routing) continue;
    routed.emplace_back(parts_->config.num_experts_per_tok,
                        nn::Sequences{.mask = real_tokens(batch, weights.back()),
                                      .documents = batch.documents,
                                      .split = batch.split});
  }
  auto states = parts_->hidden(batches, [&](std::size_t i, const Tensor& logits) {
    if (follows_routing) routed[i].add(parts_->aux_loss_coef > 0 ? logits : logits.detach());
  });
  auto count = torch::zeros({}, batches.front().weights.options().dtype(torch::kDouble));
  for (std::size_t i = 0; i < batches.size(); ++i) {
    const auto& targets = batches[i].targets;
    const auto& scales = weights[i];
    const nn::CrossEntropyOptions options = {.soft_cap = parts_->soft_cap(),
                                             .counted_targets = batches[i].counted_targets};
    with_table(parts_->layers, [&]<typename Table>(Table) {
      Table::add_loss(loss, std::exchange(states[i], {}), parts_->root.head, targets, scales,
                      options);
    });
    const auto counted = (targets >= 0) * scales;
    count.add_(counted.sum());
    if (follows_routing) parts_->add_routing(loss, routed[i], counted);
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

}  // namespace tandem::models
