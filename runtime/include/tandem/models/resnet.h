#pragma once

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "tandem/models/pretrained_resnet.h"
#include "tandem/models/resnet_config.h"

namespace tandem {
class Engine;
}

// The residual networks of He et al., 2015. Names and shapes are torchvision's, so that exported
// weights load there.
namespace tandem::models {

struct ResNetOptions {
  /// Of the random weights. `build_resnet` gives it to `torch::manual_seed`.
  std::int64_t seed = 0;
  /// How many of the first blocks are recomputed.
  std::int64_t recompute = 0;
  /// `NamePatterns` of the parameters to freeze. One that matches nothing is an error.
  std::vector<std::string> freeze;
};

class ResNetImpl : public torch::nn::Module {
 public:
  /// A whole model with random weights, on the CPU. Local.
  explicit ResNetImpl(const ResNetConfig& config);
  /// Makes each block a unit as soon as it is built, and leaves `engine.attach` to the caller. The
  /// first `recompute` are recomputed, and `freeze` is as in `ResNetOptions`. All ranks call it.
  ResNetImpl(const ResNetConfig& config, Engine& engine, std::int64_t recompute = 0,
             const std::vector<std::string>& freeze = {});

  /// The logits for images of [batch, channels, height, width]. If it is sharded, all ranks call
  /// it.
  at::Tensor forward(const at::Tensor& images);
  /// Heeds `ResNetConfig::freezes_statistics`.
  void train(bool on = true) override;

 private:
  struct Parts;
  std::shared_ptr<Parts> parts_;
};
TORCH_MODULE(ResNet);

/// Seeds libtorch, builds the model a block at a time, and attaches it. All ranks call it.
ResNet build_resnet(Engine& engine, const ResNetConfig& config, const ResNetOptions& options = {});

/// Loads the weights and BatchNorm's statistics into an attached model of `pretrained.config`. The
/// model's head stays as it is, unless `with_head`. All ranks call it.
void load_weights(Engine& engine, const PretrainedResNet& pretrained, bool with_head = false);

/// A peak learning rate for tuning it with AdamW: 0.5% of the convolutions' typical weight, from
/// 0.0001 to 0.0025. Local.
double tuning_rate(const PretrainedResNet& pretrained);

}  // namespace tandem::models
