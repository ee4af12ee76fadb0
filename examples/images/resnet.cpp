#include "resnet.h"

#include <torch/nn/init.h>

#include <cstddef>
#include <utility>

#include "tandem/error.h"

namespace images {
namespace {

namespace nn = torch::nn;

nn::Conv2d make_conv(std::int64_t in, std::int64_t out, std::int64_t kernel, std::int64_t stride) {
  nn::Conv2d conv(
      nn::Conv2dOptions(in, out, kernel).stride(stride).padding(kernel / 2).bias(false));
  nn::init::kaiming_normal_(conv->weight, 0, torch::kFanOut, torch::kReLU);
  return conv;
}

}  // namespace

Config find_config(std::string name, int image_size, std::int64_t channels, std::int64_t classes) {
  const bool is_small = image_size <= 64;
  if (name == "auto") name = is_small ? "resnet8" : "resnet18";
  for (Config config : std::vector<Config>{{"resnet8", {1, 1, 1}, 16},
                                           {"resnet20", {3, 3, 3}, 16},
                                           {"resnet18", {2, 2, 2, 2}},
                                           {"resnet34", {3, 4, 6, 3}},
                                           {"resnet50", {3, 4, 6, 3}, 64, true}}) {
    if (config.name != name) continue;
    config.is_for_small_images = is_small;
    config.channels = channels;
    config.classes = classes;
    return config;
  }
  throw tandem::Error("there is no model '", name, "'; see --help");
}

BlockImpl::BlockImpl(std::int64_t in, std::int64_t width, std::int64_t stride, bool is_bottleneck) {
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
        register_module("bn" + number, nn::BatchNorm2d(conv->options.out_channels())));
  }
  if (stride != 1 || in != out_channels()) {
    downsample_ = register_module(
        "downsample",
        nn::Sequential(make_conv(in, out_channels(), 1, stride), nn::BatchNorm2d(out_channels())));
  }
}

torch::Tensor BlockImpl::forward(const torch::Tensor& input) {
  auto x = input;
  for (std::size_t i = 0; i < convs_.size(); ++i) x = norms_[i](convs_[i](i == 0 ? x : x.relu_()));
  return x.add_(downsample_ ? downsample_->forward(input) : input).relu_();
}

ResNetImpl::ResNetImpl(const Config& config, const Wrap& wrap)
    : pools_(!config.is_for_small_images) {
  std::int64_t channels = config.width;
  conv_ = register_module("conv1",
                          make_conv(config.channels, channels, pools_ ? 7 : 3, pools_ ? 2 : 1));
  norm_ = register_module("bn1", nn::BatchNorm2d(channels));
  std::int64_t number = 0;
  for (std::size_t stage = 0; stage < config.blocks.size(); ++stage) {
    nn::Sequential blocks;
    for (int i = 0; i < config.blocks[stage]; ++i) {
      Block block(channels, config.width << stage, stage > 0 && i == 0 ? 2 : 1,
                  config.has_bottlenecks);
      channels = block->out_channels();
      blocks->push_back(wrap(std::move(block), number++));
    }
    stages_.emplace_back(register_module("layer" + std::to_string(stage + 1), blocks));
  }
  head_ = register_module("fc", nn::Linear(channels, config.classes));
}

torch::Tensor ResNetImpl::forward(const torch::Tensor& images) {
  // Convolutions are faster with the channels last, and keep that layout whatever their weights'.
  // `contiguous` would leave grey images as they are, and libtorch would not see the layout.
  auto x = norm_(conv_(images.to(torch::MemoryFormat::ChannelsLast))).relu_();
  if (pools_) x = torch::max_pool2d(x, 3, 2, 1);
  for (auto& stage : stages_) x = stage->forward(x);
  // On CUDA, adaptive average pooling has no deterministic backward.
  return head_(x.mean({2, 3}));
}

}  // namespace images
