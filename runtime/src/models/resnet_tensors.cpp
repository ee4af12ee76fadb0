#include "models/resnet_tensors.h"

#include <cstddef>
#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

#include "io/text.h"
#include "tandem/error.h"

namespace tandem::models {
namespace {

/// By torchvision's names.
using ResNetShapes = std::map<std::string, std::vector<std::int64_t>>;

[[noreturn]] void refuse_resnet_variant(std::string_view variant, const std::string& tensor) {
  throw Error("by its tensor ", detail::excerpt(tensor), " it is ", variant,
              ", which is not supported; use a plain ResNet, such as timm/resnet50.a1_in1k");
}

void refuse_other_parts(const ResNetShapes& shapes) {
  for (const auto& [name, shape] : shapes) {
    if (name.starts_with("conv1.0.")) refuse_resnet_variant("a ResNet-C, -D or -T", name);
    if (name.find(".downsample.2.") != std::string::npos) refuse_resnet_variant("a ResNet-D", name);
    if (name.starts_with("layer") && name.find(".se.") != std::string::npos)
      refuse_resnet_variant("an SE- or ECA-ResNet", name);
  }
}

const std::vector<std::int64_t>& convolution_shape(const ResNetShapes& shapes,
                                                   const std::string& name) {
  const auto found = shapes.find(name);
  if (found != shapes.end() && found->second.size() == 4 && found->second[0] > 0)
    return found->second;
  throw Error("it has no convolution '", name,
              "'; use a ResNet of torchvision, timm or transformers");
}

void check_block_width(const ResNetShapes& shapes, const std::string& block, std::int64_t width) {
  const auto name = block + "conv2.weight";
  const auto& shape = convolution_shape(shapes, name);
  if (shape[1] < shape[0]) refuse_resnet_variant("a ResNeXt", name);
  if (shape[0] > width) refuse_resnet_variant("a Wide ResNet", name);
  if (shape[0] != width) refuse_resnet_variant("a ResNet of other widths", name);
}

// An import takes buffers only if they are there, and these are as needed as the weights.
void require_statistics(const ResNetShapes& shapes) {
  constexpr std::string_view kWeight = "weight";
  for (const auto& [name, shape] : shapes) {
    if (shape.size() != 1 || !name.ends_with(kWeight)) continue;
    for (const char* statistic : {"running_mean", "running_var"}) {
      const auto wanted = name.substr(0, name.size() - kWeight.size()) + statistic;
      if (shapes.contains(wanted)) continue;
      throw Error("it has no tensor ", detail::excerpt(wanted),
                  "; use a ResNet with BatchNorm, not GroupNorm, and save its whole state_dict");
    }
  }
}

}  // namespace

std::string torchvision_name(const std::string& stored) {
  using detail::concat;
  std::string_view name = stored;
  for (const std::string_view prefix : {"module.", "resnet."}) {
    if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
  }
  const auto parts = detail::split_text(name, '.');
  if (name.starts_with("classifier.1.") && parts.size() == 3) return concat("fc.", parts[2]);
  if (parts.size() < 4) return std::string(name);

  const auto tensor = parts.back();
  const auto module = parts[parts.size() - 2];
  const bool is_norm = module == "normalization";
  if (!is_norm && module != "convolution") return std::string(name);
  const char* kind = is_norm ? "bn" : "conv";
  if (name.starts_with("embedder.embedder.")) return concat(kind, "1.", tensor);

  // encoder.stages.S.layers.B, and then "shortcut" or layer.N
  if (!name.starts_with("encoder.stages.") || parts.size() < 8) return std::string(name);
  const auto stage = detail::to_number<std::uint16_t>(parts[2]);
  if (!stage) return std::string(name);
  const auto block = concat("layer", *stage + 1, ".", parts[4], ".");
  if (parts[5] == "shortcut") return concat(block, "downsample.", is_norm ? 1 : 0, ".", tensor);
  const auto number = detail::to_number<std::uint16_t>(parts[6]);
  return number ? concat(block, kind, *number + 1, ".", tensor) : std::string(name);
}

ResNetConfig resnet_of_tensors(const detail::StoredTensors& stored) {
  ResNetShapes shapes;
  for (const auto& [name, tensor] : stored) shapes[torchvision_name(name)] = tensor.shape;
  refuse_other_parts(shapes);
  const auto& stem = convolution_shape(shapes, "conv1.weight");
  convolution_shape(shapes, "layer1.0.conv1.weight");
  const auto head = shapes.find("fc.weight");
  ResNetConfig config{.width = stem[0],
                      .has_bottlenecks = shapes.contains("layer1.0.conv3.weight"),
                      .is_for_small_images = stem[2] == 3,
                      .channels = stem[1],
                      .classes = head == shapes.end() || head->second.empty() ? 0 : head->second[0],
                      .freezes_statistics = true};
  int depth = 2;
  for (std::size_t stage = 0;; ++stage) {
    int count = 0;
    for (;; ++count) {
      const auto block = detail::concat("layer", stage + 1, ".", count, ".");
      if (!shapes.contains(block + "conv1.weight")) break;
      check_block_width(shapes, block, config.width << stage);
    }
    if (count == 0) break;
    config.blocks.push_back(count);
    depth += count * (config.has_bottlenecks ? 3 : 2);
  }
  require_statistics(shapes);
  config.name = detail::concat("resnet", depth);
  return config;
}

}  // namespace tandem::models
