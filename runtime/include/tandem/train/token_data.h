#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tandem/models/model_source.h"
#include "tandem/train/data.h"
#include "tandem/train/flags.h"

// Text, tokens or conversations for a language model, opened and checked as tandem-lm does.
namespace tandem::train {

/// `--help` says what they mean.
struct TokenFlags {
  std::string data;
  std::string val_data;
  std::string token_dtype = "auto";
  std::optional<std::int64_t> cache_size;
  bool allow_missing_shards = false;
  double val_fraction = 0.01;
  std::int64_t seq_len = 128;
  /// Conversations are cut only to a length that the user has chosen.
  bool seq_len_given = false;
  /// No flag: a program sets it before `add_flags` if its model heeds `Batch::documents`, and if it
  /// takes the length from `TokenData::seq_len`. Conversations are then packed, the default
  /// --seq-len grows to the longest of them, and there are flags for the next three.
  bool can_pack = false;
  bool no_packing = false;
  bool document_boundaries = false;
  std::optional<std::int64_t> end_token;
  /// Each --data after the first.
  std::vector<std::string> more_data;
  /// One for each --data, or none.
  std::vector<double> data_weights;

  /// Those of --data and --val-data, for `TrainerOptions::inputs`.
  std::vector<std::string> paths() const;
};

/// Adds a flag for each, unless the program has added its own of that name. Local.
void add_flags(FlagParser& parser, TokenFlags& flags);
/// Adds --data alone, for a program whose help is to name a default of its own. Local.
void add_data_flag(FlagParser& parser, TokenFlags& flags, const std::string& shown_default = "");

/// Its batches have the fields "tokens" and "targets". A target of -100 has no loss.
struct TokenData : Data {
  /// Whether the training data is raw text, whose bytes are the tokens.
  bool is_text = false;
  /// --seq-len, or what its default has grown to.
  std::int64_t seq_len = 0;
};

/// Refuses tokens from `vocab_size` on, and data that different tokenizers have made. Local, and
/// only rank 0 warns.
TokenData open_token_data(const World& world, const Flags& flags, const TokenFlags& tokens,
                          std::int64_t vocab_size);

/// The same for a decoder. It also refuses text if the model's tokens are not bytes, and the tokens
/// of another tokenizer than the model's. Then it puts into `model.files` what the data teaches:
/// its tokenizer, and where to stop.
TokenData open_token_data(const World& world, const Flags& flags, const TokenFlags& tokens,
                          models::ModelSource& model);

}  // namespace tandem::train
