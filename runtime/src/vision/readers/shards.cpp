#include "vision/readers/shards.h"

#include <algorithm>
#include <string_view>

#include "data/storage/role.h"
#include "data/storage/series.h"
#include "data/storage/storage.h"
#include "io/checksum.h"
#include "vision/catalog.h"

namespace tandem::vision::detail {
namespace {

using tandem::detail::Found;

std::vector<Found> find_shards(const std::string& pattern, const StorageOptions& options) {
  tandem::detail::Storage storage(options);
  const auto all = storage.find(pattern);
  auto shards = all;
  std::erase_if(shards, [](const Found& found) {
    return found.in_folder ? !tandem::detail::is_tar(found.name) : found.name.ends_with(".index");
  });
  check_none_unfinished(storage, shards, all, tandem::detail::kTarSuffixes);
  check_series(storage, shards);
  return shards;
}

std::string split_of(const std::string& name) {
  const auto role = tandem::detail::role_in(name);
  if (role == tandem::detail::Role::kTest) return "test";
  return is_held_out(role) ? "val" : "train";
}

std::string escape_braces(std::string_view address) {
  std::string pattern;
  for (const char letter : address) {
    if (letter == '{' || letter == '}' || letter == '\\') pattern += '\\';
    pattern += letter;
  }
  return pattern;
}

}  // namespace

std::map<std::string, std::string> split_shards(const std::string& pattern,
                                                const StorageOptions& options) {
  std::map<std::string, std::string> splits;
  const auto shards = find_shards(pattern, options);
  for (const auto& found : shards) {
    auto& joined = splits[split_of(found.name)];
    joined += (joined.empty() ? "" : "::") + escape_braces(found.address);
  }
  if (splits.size() > 1) return splits;
  if (splits.empty() || splits.contains("train")) return {{"train", pattern}};
  // Held-out shards are trained on only if the pattern itself names them, as "val-*.tar" does.
  const bool names_them = split_of(pattern.substr(pattern.rfind('/') + 1)) != "train";
  const bool are_named = std::ranges::none_of(shards, [&](const Found& found) {
    return found.by_wildcard ? !names_them : found.in_folder;
  });
  if (are_named) return {{"train", splits.begin()->second}};
  return splits;
}

std::vector<std::uint64_t> shard_ids(const std::string& pattern, const StorageOptions& options) {
  const auto shards = find_shards(pattern, options);
  std::vector<std::uint64_t> ids(shards.size());
  std::ranges::transform(shards, ids.begin(), [](const Found& found) {
    return tandem::detail::hash_bytes(real_path(found.address).native());
  });
  return ids;
}

}  // namespace tandem::vision::detail
