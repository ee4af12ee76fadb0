#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

// The folders that launch/tokenize writes. All calls are local.
namespace tandem::models {

/// Texts by name, such as the contents of small files.
using Texts = std::map<std::string, std::string>;

/// What launch/tokenize says of its shards, in tokens.json. Older folders say less.
struct TokenFolder {
  std::filesystem::path path;
  bool is_chat = false;
  /// Some of the tokenizer's tokens, with their ids.
  std::map<std::string, std::int64_t> samples;
  std::optional<std::int64_t> start_token;
  /// Those that end an answer or a document.
  std::vector<std::int64_t> stop_tokens;

  /// The files of the tokenizer that made it.
  Texts tokenizer_files() const;
};

/// The folders that the local files among `shards` belong to, each once.
std::vector<TokenFolder> token_folders(const std::vector<std::string>& shards);

/// Throws if the samples of two show that different tokenizers made them.
void check_alike(const std::vector<TokenFolder>& folders);

}  // namespace tandem::models
