#include "token_folder.h"

#include <algorithm>
#include <exception>
#include <nlohmann/json.hpp>
#include <system_error>

#include "tandem/error.h"

namespace llama {
namespace {

namespace fs = std::filesystem;
using tandem::Error;

constexpr const char* kDescription = "tokens.json";

// By their count alone, since people rename a shard to validate on it.
void check_shards(const fs::path& folder, std::int64_t written) {
  const auto is_shard = [](const fs::directory_entry& entry) {
    const std::string name = entry.path().filename();
    return name.ends_with(".npy") || name.ends_with(".npy.gz") || name.ends_with(".safetensors");
  };
  const auto found = std::ranges::count_if(fs::recursive_directory_iterator(folder), is_shard);
  if (found >= written) return;
  throw Error("launch/tokenize wrote ", written, " shards, but the folder has ", found,
              "; copy the others, or set \"shards\" here to ", found, " to train on these alone");
}

TokenFolder read_folder(const fs::path& path, bool is_whole) try {
  const auto json = nlohmann::json::parse(read_text(path / kDescription, 1));
  TokenFolder folder;
  folder.path = path;
  folder.is_chat = json.value("chat", false);
  folder.samples = json.value("samples", folder.samples);
  folder.stop_tokens = json.value("stop_tokens", folder.stop_tokens);
  if (const auto start = json.value("start_token", nlohmann::json()); !start.is_null())
    folder.start_token = start.get<std::int64_t>();
  if (is_whole && json.contains("shards")) check_shards(path, json.at("shards"));
  return folder;
} catch (const std::exception& error) {
  throw Error("'", (path / kDescription).string(), "': ", error.what());
}

}  // namespace

Texts TokenFolder::tokenizer_files() const {
  Texts files;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(path / "tokenizer", absent)) {
    const std::string name = entry.path().filename();
    try {
      if (is_tokenizer_file(name)) files[name] = read_text(entry, 256);
    } catch (const std::exception& error) {
      throw Error("'", entry.path().string(), "': ", error.what());
    }
  }
  return files;
}

std::vector<TokenFolder> token_folders(const std::string& data) {
  std::vector<TokenFolder> folders;
  std::error_code ignored;
  const bool is_one = fs::exists(data, ignored);
  for (std::size_t start = 0; start < data.size();) {
    const auto end = is_one ? data.size() : std::min(data.find("::", start), data.size());
    const fs::path path = data.substr(start, end - start);
    start = end + 2;
    const bool is_whole = fs::is_directory(path, ignored);
    const std::string name = path.filename();
    if (!is_whole && !name.ends_with(".npy") && !name.ends_with('*')) continue;
    const auto folder = is_whole ? path : fs::absolute(path).parent_path();
    if (fs::exists(folder / kDescription, ignored))
      folders.push_back(read_folder(folder, is_whole));
  }
  return folders;
}

}  // namespace llama
