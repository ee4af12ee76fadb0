#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tandem/models/pretrained_resnet.h"
#include "tandem/train/data.h"
#include "tandem/train/flags.h"
#include "tandem/transforms.h"

// Images with classes, opened and checked as tandem-images does. Link `tandem::train_vision` for
// these. All calls are local.
namespace tandem::train {

/// `--help` says what they mean.
struct ImageFlags {
  std::string data;
  std::string split = "train";
  std::string label;
  std::string val_data;
  std::string val_split;
  std::optional<double> val_fraction;
  std::optional<int> image_size;
  bool allow_missing_shards = false;
  bool no_augment = false;
  std::optional<int> workers;
  std::int64_t max_bad_samples = 0;
};

/// Adds a flag for each, unless the program has added its own of that name.
void add_flags(FlagParser& parser, ImageFlags& flags);

/// Its batches have the fields "image" and "label".
struct ImageData : Data {
  std::vector<std::string> classes;
  std::int64_t channels = 0;
  int image_size = 0;
  /// The shorter side, before the middle is cropped.
  int resize = 0;
  vision::Normalize normalize;
  /// A line for the user.
  std::string summary;
};

/// Finds the validation split or sets images aside, and chooses the transforms. Refuses images
/// without a class, a single class, and validation images that are trained on or numbered
/// otherwise, with --eval-only also by the checkpoint in --out. Only rank 0 warns.
///
/// For a `pretrained` model the images get its channels, its normalisation and by default its size.
ImageData open_image_data(const World& world, const Flags& flags, const ImageFlags& images,
                          const std::optional<models::PretrainedResNet>& pretrained = {});

/// The content of classifier.json, for `TrainerOptions::files`: the model's name, the preprocessing
/// and the classes.
std::string classifier_json(const ImageData& data, const std::string& model);

}  // namespace tandem::train
