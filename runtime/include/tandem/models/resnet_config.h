#pragma once

#include <cstdint>
#include <string>
#include <vector>

// The description of a ResNet. All calls are local.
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
  /// Whether a BatchNorm whose weight is frozen also keeps its statistics, and uses them in
  /// training. That suits pretrained ones.
  bool freezes_statistics = false;
};

/// What `find_resnet` takes.
std::vector<std::string> resnet_names();

/// `name` is resnet8, resnet20, resnet18, resnet34 or resnet50, or "auto" to go by the size.
ResNetConfig find_resnet(std::string name, int image_size, std::int64_t channels,
                         std::int64_t classes);

}  // namespace tandem::models
