#pragma once

#include <cstdint>
#include <filesystem>
#include <set>
#include <string>

#include "io/file.h"

// The small files of a model's folder at Hugging Face.
namespace tandem::models {

/// Text loses its byte-order mark: these files come out with an export, and transformers refuses
/// one.
inline std::string read_model_file(const std::filesystem::path& path) {
  constexpr std::int64_t kMostMib = 256;
  const bool is_binary = path.filename().string().starts_with("tokenizer.model");
  return is_binary ? detail::read_file(path, kMostMib) : detail::read_text(path, kMostMib);
}

inline bool holds_vocabulary(const std::string& name) {
  return name == "tokenizer.json" || name.starts_with("tokenizer.model") || name == "vocab.json" ||
         name == "tekken.json";
}

/// The vocabulary, the tokenizer's settings or its chat template.
inline bool is_tokenizer_file(const std::string& name) {
  static const std::set<std::string> kOthers = {"tokenizer_config.json", "special_tokens_map.json",
                                                "added_tokens.json",     "merges.txt",
                                                "chat_template.jinja",   "chat_template.json"};
  return holds_vocabulary(name) || kOthers.contains(name);
}

/// Whether it has the form "owner/name", with or without "@revision".
bool is_hub_name(const std::string& name);
/// The remedy for such a name that is not in Hugging Face's cache, as the end of a message.
std::string how_to_download(const std::string& name);

}  // namespace tandem::models
