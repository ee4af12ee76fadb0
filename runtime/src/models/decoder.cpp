#include "tandem/models/decoder.h"

#include <torch/types.h>
#include <torch/utils.h>

#include <array>
#include <cstddef>
#include <functional>
#include <utility>

#include "models/block_placement.h"
#include "models/decoder_forward.h"
#include "models/parameter_maker.h"
#include "models/rotary.h"
#include "tandem/nn.h"
#include "tandem/weights.h"

namespace tandem::models {
namespace {

using at::Tensor;
using torch::nn::Module;

/// What the two tables share.
struct TensorTable {
  using Tensor = at::Tensor;
  using Affine = nn::Affine;

  /// From [batch, heads, length, size] to [batch, length, channels].
  static Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value,
                          const Tensor& /*cos*/, std::int64_t window) {
    return nn::attention(query, key, value, {.window = window}).transpose(1, 2).flatten(2);
  }
};

struct LibtorchOperations : TensorTable {
  static Tensor embedding(const Tensor& weight, const Tensor& ids, std::int64_t padding_idx) {
    return torch::embedding(weight, ids, padding_idx);
  }
  static Tensor linear(const Tensor& x, const Affine& layer) {
    return torch::linear(x, layer.weight, layer.bias);
  }
  static Tensor rms_norm(const Tensor& x, const Tensor& gain, double eps) {
    return torch::rms_norm(x, {x.size(-1)}, gain, eps);
  }
  static Tensor add(const Tensor& a, const Tensor& b) { return a + b; }
  static Tensor multiply(const Tensor& a, const Tensor& b) { return a * b; }
  static Tensor silu(const Tensor& x) { return torch::silu(x); }
  static Tensor split_heads(const Tensor& x, const Tensor& cos) {
    return x.unflatten(-1, {-1, cos.size(-1)}).transpose(1, 2);
  }
  // Pairs element i with element i + half, as Hugging Face does.
  static Tensor rotary(const Tensor& x, const Tensor& cos, const Tensor& sin) {
    const auto halves = x.chunk(2, -1);
    return x * cos + torch::cat({-halves[1], halves[0]}, -1) * sin;
  }
  static Tensor linear_cross_entropy(const Tensor& hidden, const Affine& head,
                                     const Tensor& targets) {
    const auto scores = linear(hidden, head).flatten(0, 1).log_softmax(-1, torch::kFloat);
    return torch::nll_loss(scores, targets.flatten(), {}, at::Reduction::None).view_as(targets);
  }
  static void add_loss(nn::DeferredLoss& sum, const Tensor& hidden, const Affine& head,
                       const Tensor& targets, const Tensor& scales) {
    sum.add((linear_cross_entropy(hidden, head, targets) * scales).sum());
  }
};

struct FusedLayers : TensorTable {
  static Tensor embedding(const Tensor& weight, const Tensor& ids, std::int64_t padding_idx) {
    return nn::embedding(weight, ids, padding_idx);
  }
  static Tensor linear(const Tensor& x, const Affine& layer) {
    return nn::linear(x, layer.weight, layer.bias);
  }
  static Tensor rms_norm(const Tensor& x, const Tensor& gain, double eps) {
    return nn::rms_norm(x, gain, eps);
  }
  static std::array<Tensor, 2> add_norm_linear(const Tensor& x, const Tensor& branch,
                                               const Tensor& gain, double eps,
                                               const std::vector<Affine>& layers) {
    return nn::add_norm_linear(x, branch, gain, eps, layers);
  }
  static std::array<Tensor, 3> rotary_heads(const Tensor& joined, const Tensor& cos,
                                            const Tensor& sin, std::int64_t key_heads) {
    return nn::rotary_heads(joined, cos, sin, key_heads);
  }
  static Tensor swiglu_linear(const Tensor& gate_and_up, const Affine& layer) {
    return nn::swiglu_linear(gate_and_up, layer.weight, layer.bias);
  }
  // In place, unless autocast has made the branch narrower than the stream.
  static Tensor add(const Tensor& branch, const Tensor& stream) {
    return branch.dtype() == stream.dtype() ? branch.add_(stream) : branch + stream;
  }
  static Tensor linear_cross_entropy(const Tensor& hidden, const Affine& head,
                                     const Tensor& targets) {
    return nn::linear_cross_entropy(hidden, head, targets);
  }
  static void add_loss(nn::DeferredLoss& sum, const Tensor& hidden, const Affine& head,
                       const Tensor& targets, const Tensor& scales) {
    sum.add_cross_entropy(hidden, head, targets, scales);
  }
};

// Calls `use` with an object of the table's type.
template <typename Use>
auto with_table(Layers layers, const Use& use) {
  return layers == Layers::kFused ? use(FusedLayers()) : use(PlainLayers<LibtorchOperations>());
}

class DecoderBlock : public Module {
 public:
  DecoderBlock(const DecoderConfig& config, at::Device device, Layers layers)
      : Module("DecoderBlock"), config_(config), layers_(layers) {
    ParameterMaker make(*this, config, device);
    weights_ = make_block_weights<nn::Affine>(config, make);
  }

  Tensor forward(const Tensor& x, const Tensor& cos, const Tensor& sin) {
    return with_table(layers_, [&]<typename Table>(Table) {
      return block_forward<Table>(config_, weights_, x, RotaryTables<Tensor>{cos, sin});
    });
  }

 private:
  DecoderConfig config_;
  Layers layers_;
  BlockWeights<nn::Affine> weights_;
};

}  // namespace

struct DecoderImpl::Parts {
  using BlockCall = Tensor(const Tensor& x, const Tensor& cos, const Tensor& sin);

  Parts(Module& model, const DecoderConfig& description, at::Device device, Layers table,
        const BlockPlacement& placement)
      : config(description), layers(table) {
    ParameterMaker make(model, config, device);
    root =
        make_decoder_weights<nn::Affine>(config, make, [&](const char* list, std::int64_t number) {
          blocks.push_back(placement.add<BlockCall>(
              make.module(list), std::make_shared<DecoderBlock>(config, device, layers), number));
        });
    frequencies = torch::tensor(rotary_frequencies(config)).to(device);
  }

  DecoderConfig config;
  Layers layers;
  RootWeights<nn::Affine> root;
  std::vector<std::function<BlockCall>> blocks;
  /// No buffer, since it follows from the configuration and belongs in no file.
  Tensor frequencies;
};

DecoderImpl::DecoderImpl(const DecoderConfig& config, at::Device device, Layers layers)
    : parts_(std::make_shared<Parts>(*this, config, device, layers, BlockPlacement())) {}

DecoderImpl::DecoderImpl(const DecoderConfig& config, Engine& engine, Layers layers,
                         std::int64_t recompute)
    : parts_(std::make_shared<Parts>(*this, config, engine.device(), layers,
                                     BlockPlacement{&engine, recompute})) {}

const DecoderConfig& DecoderImpl::config() const { return parts_->config; }

Tensor DecoderImpl::forward(const Tensor& tokens) {
  return LibtorchOperations::linear(hidden({tokens})[0], parts_->root.head);
}

std::vector<Tensor> DecoderImpl::hidden(const std::vector<Tensor>& batches) {
  for (const auto& tokens : batches) {
    if (!tokens.defined()) throw Error("[Decoder] the tokens are undefined");
    if (tokens.dim() != 2)
      throw Error("[Decoder] the tokens are ", tokens.sizes(), "; they must be [batch, length]");
  }
  const auto rotary_for = [&](const Tensor& tokens) {
    return rotary_tables(parts_->frequencies.to(tokens.device()), tokens.size(1),
                         parts_->root.embedding.scalar_type());
  };
  const auto call_block = [&](std::int64_t number, const Tensor& x,
                              const RotaryTables<Tensor>& rotary) {
    return parts_->blocks[number](x, rotary.cos, rotary.sin);
  };
  return with_table(parts_->layers, [&]<typename Table>(Table) {
    return decoder_forward<Table>(parts_->config, parts_->root, batches, rotary_for, call_block);
  });
}

Tensor DecoderImpl::losses(const Tensor& hidden_states, const Tensor& targets) {
  return with_table(parts_->layers, [&]<typename Table>(Table) {
    return Table::linear_cross_entropy(hidden_states, parts_->root.head, targets);
  });
}

Tensor DecoderImpl::add_losses(nn::DeferredLoss& loss, const std::vector<MicroBatch>& batches) {
  if (batches.empty()) throw Error("[Decoder] there are no micro-batches; pass one or more");
  std::vector<Tensor> states;
  for (const auto& [tokens, targets, weights] : batches) {
    if (!tokens.defined() || !targets.defined() || !weights.defined())
      throw Error(
          "[Decoder] a micro-batch needs tokens, targets and weights, but one is undefined");
    if (targets.sizes() != tokens.sizes() || weights.dim() != 1 || tokens.dim() != 2 ||
        weights.size(0) != tokens.size(0)) {
      throw Error("[Decoder] tokens, targets and weights are ", tokens.sizes(), ", ",
                  targets.sizes(), " and ", weights.sizes(),
                  "; they must be [batch, length], the same, and [batch]");
    }
    states.push_back(tokens);
  }
  states = hidden(states);
  auto count = torch::zeros({}, batches.front().weights.options().dtype(torch::kDouble));
  for (std::size_t i = 0; i < batches.size(); ++i) {
    const auto& targets = batches[i].targets;
    const auto scales = batches[i].weights.unsqueeze(1);
    with_table(parts_->layers, [&]<typename Table>(Table) {
      Table::add_loss(loss, std::exchange(states[i], {}), parts_->root.head, targets, scales);
    });
    count.add_(((targets >= 0) * scales).sum());
  }
  return count;
}

Decoder build_decoder(Engine& engine, const DecoderConfig& config, const DecoderOptions& options) {
  torch::manual_seed(options.seed);
  Decoder model(config, engine, options.layers, options.recompute);
  engine.attach(*model);
  return model;
}

void load_weights(Engine& engine, const ModelSource& source) {
  // Older files store the rotary table, which follows from the configuration.
  const auto is_table = [](const std::string& name) {
    return name.ends_with("rotary_emb.inv_freq");
  };
  if (source.weights) import_weights(engine, *source.weights, {.ignore = is_table});
}

}  // namespace tandem::models
