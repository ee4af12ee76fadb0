#include "tandem/models/resnet_config.h"

#include "io/text.h"
#include "tandem/error.h"

namespace tandem::models {
namespace {

std::vector<ResNetConfig> resnet_presets() {
  return {{"resnet8", {1, 1, 1}, 16},
          {"resnet20", {3, 3, 3}, 16},
          {"resnet18", {2, 2, 2, 2}},
          {"resnet34", {3, 4, 6, 3}},
          {"resnet50", {3, 4, 6, 3}, 64, true}};
}

}  // namespace

std::vector<std::string> resnet_names() {
  std::vector<std::string> names = {"auto"};
  for (const auto& config : resnet_presets()) names.push_back(config.name);
  return names;
}

ResNetConfig find_resnet(std::string name, int image_size, std::int64_t channels,
                         std::int64_t classes) {
  const bool is_small = image_size <= 64;
  if (name == "auto") name = is_small ? "resnet8" : "resnet18";
  for (auto config : resnet_presets()) {
    if (config.name != name) continue;
    config.is_for_small_images = is_small;
    config.channels = channels;
    config.classes = classes;
    return config;
  }
  throw Error("there is no model '", name, "'; use one of ", detail::join(resnet_names(), ", "));
}

}  // namespace tandem::models
