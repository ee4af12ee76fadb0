#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "tandem/models/decoder_config.h"
#include "tandem/models/token_folder.h"

// Hugging Face's model folders, in and out. All calls are local.
namespace tandem::models {

/// Where a decoder comes from: what --model names.
struct ModelSource {
  DecoderConfig config;
  /// The folder with its weights, unless it starts from random ones.
  std::optional<std::filesystem::path> weights;
  /// Its config.json and its tokenizer's files. As `ExportOptions::files` they make an export a
  /// folder that transformers loads.
  Texts files;
  /// Whether `weights` also holds a vision tower. Only the text model is loaded, and `files`
  /// describe that alone.
  bool is_multimodal = false;
  /// What `find_model` was given.
  std::string name;

  /// What transformers calls the decoder's module or parameter `own`, once it has loaded
  /// `weights`.
  std::string name_in_transformers(const std::string& own) const;
  /// Whether it was made for tokens that are not bytes.
  bool has_own_tokens() const;
  /// Says in its files that its tokens are bytes, with a tokenizer for transformers.
  void use_byte_tokens();
  /// Says in its files what training on `folders` teaches: where to stop, and with which tokenizer
  /// and chat template. Its identity stays.
  void use_tokens_of(const std::vector<TokenFolder>& folders);
  /// Throws if launch/tokenize wrote one of `folders` with another tokenizer than its files hold.
  void check_tokens(const std::vector<TokenFolder>& folders) const;
  /// All that makes it the model it is, for a checkpoint to compare.
  Texts identity() const;
};

/// Such as "tiny, 30m, 135m".
std::string preset_names();

/// `name` is a preset, a config.json, a folder with that and weights, or the name at Hugging Face
/// of a model that is in their cache.
ModelSource find_model(const std::string& name);

}  // namespace tandem::models
