#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tandem/world.h"

namespace llama {

/// The settings of tandem-lm; `--help` says what they mean.
struct Flags {
  std::string model = "tiny";
  std::string data;
  std::string val_data;
  double val_fraction = 0.01;
  std::int64_t eval_every = 0;
  std::int64_t eval_batches = 8;
  std::int64_t seq_len = 128;
  std::optional<std::int64_t> global_batch;
  std::int64_t micro_batch = 0;
  std::int64_t steps = 200;
  std::optional<double> lr;
  std::optional<double> min_lr;
  std::string schedule = "cosine";
  std::optional<std::int64_t> warmup;
  double weight_decay = 0.1;
  double clip = 1;
  std::int64_t seed = 0;
  bool no_shuffle = false;
  std::string dtype = "auto";
  /// How many of the first layers are recomputed.
  std::int64_t recompute = 0;
  tandem::WorldOptions world;
  std::string out;
};

/// Empty if the user asked for help, which rank 0 has then printed.
std::optional<Flags> parse_flags(int argc, const char* const* argv);

}  // namespace llama
