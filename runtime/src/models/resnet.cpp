#include "tandem/models/resnet.h"

#include <torch/nn/init.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>
#include <torch/utils.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <functional>
#include <utility>

#include "checkpoint/tensors.h"
#include "models/block_placement.h"
#include "models/resnet_tensors.h"
#include "tandem/error.h"
#include "tandem/freeze.h"
#include "tandem/weights.h"

namespace tandem::models {
namespace {

using torch::nn::BatchNorm2d;
using torch::nn::Conv2d;

Conv2d make_conv(std::int64_t in, std::int64_t out, std::int64_t kernel, std::int64_t stride) {
  Conv2d conv(
      torch::nn::Conv2dOptions(in, out, kernel).stride(stride).padding(kernel / 2).bias(false));
  torch::nn::init::kaiming_normal_(conv->weight, 0, torch::kFanOut, torch::kReLU);
  return conv;
}

class ResidualBlock : public torch::nn::Module {
 public:
  ResidualBlock(std::int64_t in, std::int64_t width, std::int64_t stride, bool is_bottleneck)
      : Module("ResidualBlock") {
    if (is_bottleneck) {
      convs_ = {make_conv(in, width, 1, 1), make_conv(width, width, 3, stride),
                make_conv(width, 4 * width, 1, 1)};
    } else {
      convs_ = {make_conv(in, width, 3, stride), make_conv(width, width, 3, 1)};
    }
    for (const auto& conv : convs_) {
      const auto number = std::to_string(norms_.size() + 1);
      register_module("conv" + number, conv);
      norms_.emplace_back(
          register_module("bn" + number, BatchNorm2d(conv->options.out_channels())));
    }
    if (stride == 1 && in == out_channels()) return;
    const auto shortcut = register_module("downsample", std::make_shared<Module>("downsample"));
    shortcut_conv_ = shortcut->register_module("0", make_conv(in, out_channels(), 1, stride));
    shortcut_norm_ = shortcut->register_module("1", BatchNorm2d(out_channels()));
  }

  at::Tensor forward(const at::Tensor& input) {
    auto x = input;
    for (std::size_t i = 0; i < convs_.size(); ++i)
      x = norms_[i](convs_[i](i == 0 ? x : x.relu_()));
    return x.add_(shortcut_conv_ ? shortcut_norm_(shortcut_conv_(input)) : input).relu_();
  }

  std::int64_t out_channels() const { return convs_.back()->options.out_channels(); }

 private:
  std::vector<Conv2d> convs_;
  std::vector<BatchNorm2d> norms_;
  Conv2d shortcut_conv_{nullptr};
  BatchNorm2d shortcut_norm_{nullptr};
};

}  // namespace

struct ResNetImpl::Parts {
  using BlockCall = at::Tensor(const at::Tensor&);

  Parts(Module& model, const ResNetConfig& config, const BlockPlacement& placement,
        NamePatterns frozen = {})
      : pools(!config.is_for_small_images) {
    if (config.width < 1 || config.channels < 1 || config.classes < 1) {
      throw Error("[ResNet] width, channels and classes are ", config.width, ", ", config.channels,
                  " and ", config.classes, "; use 1 or more for each");
    }
    std::int64_t channels = config.width;
    conv = model.register_module(
        "conv1", make_conv(config.channels, channels, pools ? 7 : 3, pools ? 2 : 1));
    norm = model.register_module("bn1", BatchNorm2d(channels));
    for (std::size_t stage = 0; stage < config.blocks.size(); ++stage) {
      const auto name = "layer" + std::to_string(stage + 1);
      const auto list = model.register_module(name, std::make_shared<Module>(name));
      for (int i = 0; i < config.blocks[stage]; ++i) {
        auto block = std::make_shared<ResidualBlock>(
            channels, config.width << stage, stage > 0 && i == 0 ? 2 : 1, config.has_bottlenecks);
        channels = block->out_channels();
        tandem::freeze(*block, frozen, detail::concat(name, ".", i, "."));
        blocks.push_back(placement.add<BlockCall>(*list, std::move(block), std::ssize(blocks)));
      }
    }
    head = model.register_module("fc", torch::nn::Linear(channels, config.classes));
    tandem::freeze(model, frozen);
    frozen.check_all_matched();
    if (!config.freezes_statistics) return;
    for (const auto& module : model.modules(/*include_self=*/false)) {
      auto* each = module->as<BatchNorm2d>();
      if (each == nullptr || !is_frozen(each->weight)) continue;
      each->eval();
      frozen_norms.push_back(module);
    }
  }

  bool pools;
  Conv2d conv{nullptr};
  BatchNorm2d norm{nullptr};
  std::vector<std::function<BlockCall>> blocks;
  torch::nn::Linear head{nullptr};
  std::vector<std::shared_ptr<Module>> frozen_norms;
};

ResNetImpl::ResNetImpl(const ResNetConfig& config)
    : parts_(std::make_shared<Parts>(*this, config, BlockPlacement())) {}

ResNetImpl::ResNetImpl(const ResNetConfig& config, Engine& engine, std::int64_t recompute,
                       const std::vector<std::string>& freeze)
    : parts_(std::make_shared<Parts>(*this, config, BlockPlacement{&engine, recompute},
                                     NamePatterns("--freeze", freeze))) {}

void ResNetImpl::train(bool on) {
  Module::train(on);
  for (const auto& norm : parts_->frozen_norms) norm->eval();
}

at::Tensor ResNetImpl::forward(const at::Tensor& images) {
  // Convolutions are faster with the channels last, and keep that layout whatever their weights'.
  // `contiguous` would leave grey images as they are, and libtorch would not see the layout.
  auto x = parts_->norm(parts_->conv(images.to(torch::MemoryFormat::ChannelsLast))).relu_();
  if (parts_->pools) x = torch::max_pool2d(x, 3, 2, 1);
  for (const auto& block : parts_->blocks) x = block(x);
  // On CUDA, adaptive average pooling has no deterministic backward.
  return parts_->head(x.mean({2, 3}));
}

ResNet build_resnet(Engine& engine, const ResNetConfig& config, const ResNetOptions& options) {
  torch::manual_seed(options.seed);
  ResNet model(config, engine, options.recompute, options.freeze);
  engine.attach(*model);
  return model;
}

void load_weights(Engine& engine, const PretrainedResNet& pretrained, bool with_head) {
  const auto is_new = [&](const std::string& name) {
    return !with_head && name.starts_with("fc.");
  };
  import_weights(engine, pretrained.weights, {.rename = torchvision_name, .keep = is_new});
}

// BatchNorm cancels a convolution's scale, so recipes leave weights of very different sizes, while
// AdamW's steps are as large for all.
double tuning_rate(const PretrainedResNet& pretrained) {
  std::vector<double> sizes;
  for (const auto& [name, tensor] : detail::open_safetensors(pretrained.weights)) {
    if (tensor.shape.size() != 4) continue;
    const auto values = at::empty({std::min<std::int64_t>(tensor.count(), 1 << 14)}, at::kDouble);
    detail::fill(values, tensor, 0);
    sizes.push_back(values.square().mean().sqrt().nan_to_num().item<double>());
  }
  std::ranges::sort(sizes);
  return std::clamp(std::round(50 * sizes.at(sizes.size() / 2)), 1.0, 25.0) / 10000;
}

}  // namespace tandem::models
