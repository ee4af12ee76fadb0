#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "training/flags.h"

namespace images {

/// tandem-images' settings; `--help` says what they mean.
struct Flags : training::Flags {
  std::string data;
  std::string split = "train";
  std::string label;
  std::string val_data;
  std::string val_split;
  std::optional<double> val_fraction;
  std::string model = "auto";
  std::optional<int> image_size;
  bool allow_missing_shards = false;
  bool no_augment = false;
  std::optional<int> workers;
  std::int64_t max_bad_samples = 0;
  // These two give `steps`, once the data is known.
  std::optional<std::int64_t> epochs;
  std::optional<std::int64_t> last_step;
};

constexpr std::int64_t kDefaultEpochs = 4;

/// Empty if the user asked for help, which rank 0 has then printed.
std::optional<Flags> parse_flags(int argc, const char* const* argv);

}  // namespace images
