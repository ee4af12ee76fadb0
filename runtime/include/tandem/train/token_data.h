#pragma once

#include <cstdint>
#include <optional>
#include <string>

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
};

/// Adds a flag for each, unless the program has added its own of that name. Local.
void add_flags(FlagParser& parser, TokenFlags& flags);

/// Its batches have the fields "tokens" and "targets". A target of -100 has no loss.
struct TokenData : Data {
  /// Whether the training data is raw text, whose bytes are the tokens.
  bool is_text = false;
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
