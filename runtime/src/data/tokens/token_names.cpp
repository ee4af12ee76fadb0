#include "data/tokens/token_names.h"

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <set>
#include <string>
#include <string_view>
#include "io/text.h"

namespace tandem::detail {
namespace {

namespace fs = std::filesystem;

std::string suffix_of(const Found& file) {
  fs::path name = file.name;
  return (name.extension() == ".gz" ? name.replace_extension() : name).extension();
}

bool describes_data(const Found& file) {
  const auto name = lower_case(fs::path(file.name).filename().native());
  constexpr std::string_view kStarts[] = {"readme", "license", "licence", "dataset_info"};
  return std::ranges::any_of(kStarts, [&](auto start) { return name.starts_with(start); });
}

}  // namespace

bool has_token_suffix(const Found& file) {
  return suffix_of(file) == ".bin" || suffix_of(file) == ".npy";
}

bool has_text_suffix(const Found& file) {
  static const std::set<std::string> kSuffixes = {".txt",    ".text", ".json", ".jsonl",
                                                  ".ndjson", ".csv",  ".tsv"};
  return kSuffixes.contains(suffix_of(file));
}

bool has_corpus_suffix(const Found& file) {
  return has_text_suffix(file) || suffix_of(file) == ".raw" || suffix_of(file) == ".tokens";
}

void drop_descriptions(std::vector<Found>& files) {
  const auto is_held = [](const Found& file) { return is_held_out(role_in(file.name)); };
  const auto describes = [](const Found& file) { return !file.is_named && describes_data(file); };
  if (std::ranges::any_of(files, is_held) && std::ranges::all_of(files, [&](const Found& file) {
        return is_held(file) || describes(file);
      })) {
    std::erase_if(files, std::not_fn(is_held));
  }
}

std::vector<Role> roles_of(std::span<const Found> files, bool are_text) {
  std::vector<Role> roles(files.size());
  std::ranges::transform(files, roles.begin(), role_in, &Found::name);
  if (!are_text) return roles;

  bool names_training = false;
  bool all_held_out = true;
  for (std::size_t i = 0; i < files.size(); ++i) {
    names_training = names_training || (roles[i] == Role::kTraining && has_corpus_suffix(files[i]));
    all_held_out = all_held_out && is_held_out(roles[i]);
  }
  for (std::size_t i = 0; i < files.size(); ++i) {
    const auto& file = files[i];
    const bool is_listed = !file.in_folder && !file.by_wildcard;
    if (all_held_out && !is_listed) continue;
    // Unless another is named for training, "The Turing test.txt" is a title.
    const bool is_title = file.name.find(' ') != std::string::npos;
    if (!has_corpus_suffix(file) || (!names_training && (is_listed || is_title)))
      roles[i] = Role::kUnnamed;
  }
  return roles;
}

}  // namespace tandem::detail
