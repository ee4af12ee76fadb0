#pragma once

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace tandem {
class Engine;
}

// The residual networks of He et al., 2015. Names and shapes are torchvision's, so that exported
// weights load there.
namespace tandem::models {

struct ResNetConfig {
  std::string name;
  /// Of each stage. A later stage has half the resolution and twice the width.
  std::vector<int> blocks;
  std::int64_t width = 64;
  bool has_bottlenecks = false;
  /// Whether the stem keeps the resolution, or takes a quarter of it.
  bool is_for_small_images = false;
  std::int64_t channels = 3;
  std::int64_t classes = 1000;
};

/// `name` is resnet8, resnet20, resnet18, resnet34 or resnet50, or "auto" to go by the size. Local.
ResNetConfig find_resnet(std::string name, int image_size, std::int64_t channels,
                         std::int64_t classes);

struct ResNetOptions {
  /// Of the random weights. `build_resnet` gives it to `torch::manual_seed`.
  std::int64_t seed = 0;
  /// How many of the first blocks are recomputed.
  std::int64_t recompute = 0;
};

class ResNetImpl : public torch::nn::Module {
 public:
  /// A whole model with random weights, on the CPU. Local.
  explicit ResNetImpl(const ResNetConfig& config);
  /// Makes each block a unit as soon as it is built, and leaves `engine.attach` to the caller. The
  /// first `recompute` are recomputed. All ranks call it.
  ResNetImpl(const ResNetConfig& config, Engine& engine, std::int64_t recompute = 0);

  /// The logits for images of [batch, channels, height, width]. If it is sharded, all ranks call
  /// it.
  at::Tensor forward(const at::Tensor& images);

 private:
  struct Parts;
  std::shared_ptr<Parts> parts_;
};
TORCH_MODULE(ResNet);

/// Seeds libtorch, builds the model a block at a time, and attaches it. All ranks call it.
ResNet build_resnet(Engine& engine, const ResNetConfig& config, const ResNetOptions& options = {});

}  // namespace tandem::models
