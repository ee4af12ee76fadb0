#include "token_folder.h"

#include <exception>
#include <nlohmann/json.hpp>
#include <system_error>
#include <utility>

#include "tandem/error.h"

namespace llama {
namespace {

namespace fs = std::filesystem;
using tandem::Error;

constexpr const char* kDescription = "tokens.json";

bool is_shard(const std::string& path) {
  return path.find("://") == std::string::npos &&
         (path.ends_with(".npy") || path.ends_with(".npy.gz") || path.ends_with(".safetensors"));
}

std::optional<TokenFolder> read_folder(const fs::path& path, bool holds_shards) try {
  if (std::error_code ignored; !fs::exists(path / kDescription, ignored)) return std::nullopt;
  const auto json = nlohmann::json::parse(read_text(path / kDescription, 256));
  // Other tools write files of that name too.
  if (!json.contains("tokenizer") || !json.contains("chat")) return std::nullopt;
  TokenFolder folder;
  folder.path = path;
  folder.is_chat = json.value("chat", false);
  folder.samples = json.value("samples", folder.samples);
  folder.stop_tokens = json.value("stop_tokens", folder.stop_tokens);
  if (const auto start = json.value("start_token", nlohmann::json()); !start.is_null())
    folder.start_token = start.get<std::int64_t>();
  return folder;
} catch (const std::exception& error) {
  if (!holds_shards) return std::nullopt;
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

std::vector<TokenFolder> token_folders(const std::vector<std::string>& shards) {
  std::vector<TokenFolder> folders;
  std::map<fs::path, bool> is_described;
  const auto look_in = [&](const fs::path& path, bool holds_shards) {
    const auto [known, is_new] = is_described.try_emplace(path, false);
    if (!is_new) return known->second;
    auto folder = read_folder(path, holds_shards);
    known->second = folder.has_value();
    if (folder) folders.push_back(std::move(*folder));
    return known->second;
  };
  for (const auto& shard : shards) {
    if (!is_shard(shard)) continue;
    // People link shards into another folder, and move some into one below, such as "val".
    if (look_in(fs::absolute(shard).parent_path(), true)) continue;
    const auto real = fs::weakly_canonical(shard).parent_path();
    if (!look_in(real, true)) look_in(real.parent_path(), false);
  }
  return folders;
}

void check_alike(const std::vector<TokenFolder>& folders) {
  std::map<std::string, std::pair<std::int64_t, const TokenFolder*>> ids;
  std::map<std::int64_t, std::pair<std::string, const TokenFolder*>> tokens;
  for (const auto& folder : folders) {
    for (const auto& [token, id] : folder.samples) {
      const auto& by_token = ids.try_emplace(token, id, &folder).first->second;
      const auto& by_id = tokens.try_emplace(id, token, &folder).first->second;
      if (by_token.first == id && by_id.first == token) continue;
      const auto* other = by_token.first == id ? by_id.second : by_token.second;
      throw Error("'", folder.path.string(), "': its token ", id, " is not that of '",
                  other->path.string(), "'; run launch/tokenize with one --model for both");
    }
  }
}

}  // namespace llama
