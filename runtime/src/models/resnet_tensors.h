#pragma once

#include <string>

#include "io/safetensors.h"
#include "tandem/models/resnet_config.h"

// What the stored tensors of a ResNet tell.
namespace tandem::models {

/// For a tensor of transformers' ResNet, or of one that was saved inside DataParallel. Other names
/// stay as they are.
std::string torchvision_name(const std::string& stored);

/// The ResNet that has these tensors. Throws if there is none, with the variant's name if it is a
/// known one. Tensors that do not decide the architecture are left for `import_weights` to check.
ResNetConfig resnet_of_tensors(const detail::StoredTensors& stored);

}  // namespace tandem::models
