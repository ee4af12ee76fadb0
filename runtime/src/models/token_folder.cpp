#include "tandem/models/token_folder.h"

#include <exception>
#include <system_error>
#include <utility>

#include "io/json.h"
#include "models/model_files.h"
#include "tandem/error.h"

namespace tandem::models {
namespace {

namespace fs = std::filesystem;

constexpr const char* kDescription = "tokens.json";

bool is_shard(const std::string& path) {
  return path.find("://") == std::string::npos &&
         (path.ends_with(".npy") || path.ends_with(".npy.gz") || path.ends_with(".safetensors"));
}

std::optional<TokenFolder> read_folder(const fs::path& path, bool holds_shards) try {
  if (std::error_code ignored; !fs::exists(path / kDescription, ignored)) return std::nullopt;
  const auto json = detail::parse_json(read_model_file(path / kDescription));
  // Other tools write files of that name too.
  if (!json.contains("tokenizer") || !json.contains("chat")) return std::nullopt;
  TokenFolder folder;
  folder.path = path;
  folder.is_chat = json.value("chat", false);
  folder.samples = json.value("samples", folder.samples);
  folder.stop_tokens = json.value("stop_tokens", folder.stop_tokens);
  if (const auto start = json.value("start_token", detail::Json()); !start.is_null())
    folder.start_token = start.get<std::int64_t>();
  return folder;
} catch (const std::exception& error) {
  if (!holds_shards) return std::nullopt;
  // An error in reading it has named the file already.
  const auto name = detail::concat("'", (path / kDescription).string(), "': ");
  const std::string cause = error.what();
  throw Error(cause.find(name) == std::string::npos ? name : "", cause);
}

}  // namespace

Texts TokenFolder::tokenizer_files() const {
  Texts files;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(path / "tokenizer", absent)) {
    const std::string name = entry.path().filename();
    if (is_tokenizer_file(name)) files[name] = read_model_file(entry);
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

}  // namespace tandem::models
