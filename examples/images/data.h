#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "flags.h"
#include "tandem/data_loader.h"
#include "tandem/transforms.h"

namespace images {

/// What the model is given and what it answers.
struct Task {
  std::vector<std::string> classes;
  std::int64_t channels = 0;
  int image_size = 0;
  /// The shorter side, before the middle is cropped.
  int resize = 0;
  tandem::vision::Normalize normalize;
};

struct Data {
  Task task;
  /// A line for the user.
  std::string summary;
  std::int64_t steps = 0;
  tandem::DataLoader training;
  /// Gives each sample weight 1 exactly once.
  std::optional<tandem::DataLoader> validation;
};

/// All ranks call it.
Data open_data(tandem::World& world, const Flags& given);

}  // namespace images
