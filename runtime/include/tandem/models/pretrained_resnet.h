#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "tandem/models/resnet_config.h"

// Pretrained ResNets of torchvision, timm and transformers, and those that Tandem has exported. All
// calls are local.
namespace tandem::models {

/// How a model's images were prepared. The defaults are torchvision's for ImageNet.
struct Preprocessing {
  /// The shorter side, before the middle is cropped.
  int resize = 256;
  int crop = 224;
  /// Of values from 0 to 1.
  std::vector<double> mean = {0.485, 0.456, 0.406};
  std::vector<double> std = {0.229, 0.224, 0.225};
};

struct PretrainedResNet {
  /// `classes` is that of the stored head, or 0 if there is none. Set it for a new head.
  ResNetConfig config;
  Preprocessing preprocessing;
  /// The names of the head's classes, if Tandem has exported it.
  std::vector<std::string> classes;
  /// A safetensors file, or a folder with such.
  std::filesystem::path weights;
  /// The files of its tensors, for `TrainerOptions::inputs`.
  std::vector<std::string> files;
  /// A hash of a part of each tensor.
  std::string fingerprint;

  /// Its architecture, weights and normalisation, wherever they lie, for a checkpoint to compare.
  std::string identity() const;
};

/// `name` is a safetensors file, a folder with model.safetensors, or a name in the cache of Hugging
/// Face's client. Gives nothing for one of `resnet_names()`, which have no weights.
///
/// The architecture follows from the tensors, and the preprocessing from the files beside
/// model.safetensors. Variants that `ResNet` does not compute are refused.
std::optional<PretrainedResNet> find_pretrained_resnet(const std::string& name);

}  // namespace tandem::models
