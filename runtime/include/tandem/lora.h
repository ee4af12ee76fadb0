#pragma once

#include <torch/nn/module.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tandem/nn.h"

/// LoRA: a linear layer's matrix stays frozen, and a product of two thin ones is trained beside it.
/// An adapter belongs to its layer's weight, so every call of tandem::nn that gets that weight
/// applies it. libtorch's own calls do not. All calls are local.
namespace tandem::nn {

struct LoraOptions {
  std::int64_t rank = 16;
  /// An adapter's product is multiplied by alpha / rank; by default by 2.
  std::optional<double> alpha;
  /// Patterns, as for `freeze`, of the names of the layers that get an adapter. None means
  /// "*_proj".
  std::vector<std::string> targets;
  /// With a layer's name, it decides that layer's A. libtorch's generators are left alone.
  std::int64_t seed = 0;
};

/// Gives each target the parameters `lora_A.weight`, drawn as peft draws it, and `lora_B.weight`,
/// which is 0, and freezes all other parameters. Call it before `attach`. It throws, and changes
/// nothing, if a target matches no layer, or one that is no `Linear` or `LinearWeights` of this
/// namespace, or one whose weight is tied.
void add_lora(torch::nn::Module& model, const LoraOptions& options);

/// The same for a part that is about to become a unit, and that the model will know as `name`, such
/// as "layers.3". Targets need not match here. `add_lora` on the whole model must follow, with the
/// same options: it checks them, and sees to what is in no unit.
void add_lora_to_unit(torch::nn::Module& part, const std::string& name, const LoraOptions& options);

/// `layer`, with the adapter that its weight has been given, unless it has one of its own.
Affine with_adapter(Affine layer);

struct AdaptedLayer {
  /// Such as "layers.3.q_proj". Its parameters' names add ".weight", ".lora_A.weight" and
  /// ".lora_B.weight".
  std::string name;
  Affine layer;
};

/// In the order of the model's modules. Of a sharded model, the tensors give only shapes.
std::vector<AdaptedLayer> adapted_layers(const torch::nn::Module& model);

/// A linear layer without a `forward`, from tensors that exist, for an owner that hands them to the
/// calls of this namespace. It registers them as "weight" and, if that is defined, "bias".
class LinearWeights : public torch::nn::Module {
 public:
  explicit LinearWeights(const at::Tensor& matrix, const at::Tensor& offsets = {});

  at::Tensor weight;
  at::Tensor bias;
};

}  // namespace tandem::nn
