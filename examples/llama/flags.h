#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "training/flags.h"

namespace llama {

/// The settings of tandem-lm; `--help` says what they mean.
struct Flags : training::Flags {
  std::string model = "tiny";
  std::string data;
  std::string val_data;
  std::string token_dtype = "auto";
  std::optional<std::int64_t> cache_size;
  double val_fraction = 0.01;
  std::int64_t eval_batches = 8;
  std::int64_t seq_len = 128;
  /// Conversations are cut only to a length that the user has chosen.
  bool seq_len_given = false;
  bool allow_missing_shards = false;
  bool plain_layers = false;
  std::string accumulate_by = "batch";
};

/// Empty if the user asked for help, which rank 0 has then printed.
std::optional<Flags> parse_flags(int argc, const char* const* argv);

}  // namespace llama
