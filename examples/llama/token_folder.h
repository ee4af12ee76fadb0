#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "model_files.h"

namespace llama {

/// What launch/tokenize says of its shards, in tokens.json. Older folders say less.
struct TokenFolder {
  std::filesystem::path path;
  bool is_chat = false;
  /// Some of the tokenizer's tokens, with their ids.
  std::map<std::string, std::int64_t> samples;
  std::optional<std::int64_t> start_token;
  /// Those that end an answer or a document.
  std::vector<std::int64_t> stop_tokens;

  /// Of the tokenizer that made it, by name.
  Texts tokenizer_files() const;
};

/// The local ones that `data` names, whole or by their shards. Throws if a whole one lacks a shard.
std::vector<TokenFolder> token_folders(const std::string& data);

}  // namespace llama
