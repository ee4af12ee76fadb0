#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "config.h"
#include "model_files.h"
#include "token_folder.h"

namespace llama {

/// What --model names.
struct ModelSource {
  Config config;
  /// The folder with its weights, unless it starts from random ones.
  std::optional<std::filesystem::path> weights;
  /// Its config.json and its tokenizer's files, by name.
  Texts files;

  /// Whether it was made for tokens that are not bytes.
  bool has_own_tokens() const;
  /// Says in its files that its tokens are bytes, with a tokenizer for transformers.
  void use_byte_tokens();
  /// Says in its files what training on `folders` teaches: where to stop, and with which tokenizer
  /// and chat template. Its identity stays.
  void use_tokens_of(const std::vector<TokenFolder>& folders);
  /// Throws if launch/tokenize wrote one of `folders` with another tokenizer than its files hold.
  void check_tokens(const std::vector<TokenFolder>& folders) const;
  /// All that makes it the model it is, by name.
  Texts identity() const;

 private:
  /// Replaces the start token in its files, and leaves them no stop token.
  void name_tokens(std::optional<std::int64_t> start);
};

std::string preset_names();

/// `name` is a preset, a config.json, or a folder with that and weights.
ModelSource find_model(const std::string& name);

}  // namespace llama
