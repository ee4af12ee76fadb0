#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

// The small files of a model's folder at Hugging Face.
namespace llama {

using Texts = std::map<std::string, std::string>;

/// Its errors leave naming the file to the caller.
std::string read_text(const std::filesystem::path& path, std::uintmax_t most_mib);

bool holds_vocabulary(const std::string& name);

/// The vocabulary, the tokenizer's settings or its chat template.
bool is_tokenizer_file(const std::string& name);

}  // namespace llama
