#include "data/chat/chat_files.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iomanip>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>

#include "data/storage/selection.h"
#include "data/storage/series.h"
#include "data/tokens/shard_total.h"
#include "io/safetensors.h"
#include "io/text.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

namespace fs = std::filesystem;

std::optional<int> chat_shard_number(const fs::path& shard) {
  const std::string stem = shard.stem();
  if (shard.extension() != ".safetensors" || !stem.starts_with("chat_")) return std::nullopt;
  return to_number<int>(std::string_view(stem).substr(5));
}

std::map<int, fs::path> chat_shards_in(const fs::path& folder) {
  std::map<int, fs::path> shards;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder, ignored)) {
    if (const auto number = chat_shard_number(entry.path())) shards.emplace(*number, entry.path());
  }
  return shards;
}

std::vector<Found> folders_with_shards(const fs::path& parent) {
  std::vector<Found> folders;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(parent, ignored)) {
    const std::string name = entry.path().filename();
    if (name.starts_with('.') || !entry.is_directory(ignored) || chat_shards_in(entry).empty())
      continue;
    folders.push_back({.address = entry.path(), .name = name, .is_named = false});
  }
  std::ranges::sort(folders, {}, &Found::name);
  return folders;
}

void add_chat_shards(const fs::path& folder, const StorageOptions& options,
                     std::vector<fs::path>& paths) {
  int expected = 0;
  std::int64_t tokens = 0;
  for (const auto& [number, path] : chat_shards_in(folder)) {
    if (number != expected && !options.allow_missing_shards) {
      const auto name = concat("chat_", std::setfill('0'), std::setw(5), expected, ".safetensors");
      throw Error("the numbered shard '", (folder / name).string(), "' is missing",
                  kMissingShardRemedy);
    }
    ++expected;
    paths.push_back(path);
    const auto tensors = open_safetensors(path);
    if (!tensors.contains("tokens")) throw Error("'", path.string(), "' has no vector 'tokens'");
    tokens += tensors.at("tokens").count();
  }
  Storage storage(options);
  check_shard_total(storage, folder / "tokens.json", tokens);
}

}  // namespace

bool has_chat_files(const fs::path& path) {
  std::error_code ignored;
  if (!fs::is_directory(path, ignored)) return chat_shard_number(path) && fs::exists(path, ignored);
  if (!chat_shards_in(path).empty()) return true;
  // Documents' shards, with a folder of conversations beside them, are documents.
  const auto is_tokens = [](const fs::path& file) {
    return file.extension() == ".npy" || file.extension() == ".bin";
  };
  return std::ranges::none_of(fs::directory_iterator(path, ignored), is_tokens,
                              &fs::directory_entry::path) &&
         !folders_with_shards(path).empty();
}

ChatFiles find_chat_files(const fs::path& path, const TokenOptions& options) try {
  if (std::error_code ignored; fs::is_regular_file(path, ignored)) return {{path}};
  auto folders = folders_with_shards(path);
  if (!chat_shards_in(path).empty()) {
    // A folder with shards of its own trains on those alone.
    if (options.held_out != HeldOut::kPrefer) folders.clear();
    std::erase_if(folders, [](const Found& folder) { return !is_held_out(role_in(folder.name)); });
    folders.push_back({.address = path});
  }
  if (folders.empty()) {
    throw Error("'", path.string(),
                "' has no chat_00000.safetensors; name what launch/tokenize --chat wrote");
  }
  std::vector<Role> roles(folders.size());
  std::ranges::transform(folders, roles.begin(), role_in, &Found::name);
  const auto selection = select_files(folders, roles, options.held_out, path, "ChatDataset");
  ChatFiles files{.has_validation = !selection.validation.empty()};
  for (const auto i : selection.taken)
    add_chat_shards(folders[i].address, options.storage, files.paths);
  return files;
} catch (const Error& error) {
  throw Error("[ChatDataset] ", error.what());
}

}  // namespace tandem::detail
