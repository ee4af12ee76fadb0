#include "tandem/models/hub_cache.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "io/environment.h"
#include "io/file.h"
#include "io/text.h"
#include "models/model_files.h"

namespace tandem::models {
namespace {

std::filesystem::path hub_cache_folder() {
  const std::string home = detail::environment_variable("HOME");
  for (const auto& [variable, below] : {std::pair{"HF_HUB_CACHE", ""},
                                        {"HUGGINGFACE_HUB_CACHE", ""},
                                        {"HF_HOME", "/hub"},
                                        {"XDG_CACHE_HOME", "/huggingface/hub"}}) {
    const std::string folder = detail::environment_variable(variable);
    if (!folder.empty())
      return (folder.starts_with("~/") ? home + folder.substr(1) : folder) + below;
  }
  return home + "/.cache/huggingface/hub";
}

bool is_hub_word(std::string_view word) {
  return !word.empty() && word.front() != '.' && std::ranges::all_of(word, [](char letter) {
    return detail::is_alphanumeric(letter) || letter == '-' || letter == '_' || letter == '.';
  });
}

}  // namespace

bool is_hub_name(const std::string& name) {
  const auto halves = detail::split_text(name, '@');
  return halves.size() <= 2 && std::ranges::count(halves[0], '/') == 1 &&
         std::ranges::all_of(halves, [](std::string_view half) {
           return std::ranges::all_of(detail::split_text(half, '/'), is_hub_word);
         });
}

std::string how_to_download(const std::string& name) {
  return detail::concat("it is not in Hugging Face's cache, '", hub_cache_folder().string(),
                        "'; fetch it with launch/download ", name);
}

std::optional<std::filesystem::path> find_in_hub_cache(const std::string& name) {
  if (!is_hub_name(name)) return std::nullopt;
  const auto halves = detail::split_text(name, '@');
  const auto repository =
      hub_cache_folder() / ("models--" + detail::join(detail::split_text(halves[0], '/'), "--"));
  std::string revision(halves.size() == 2 ? halves[1] : "main");
  std::error_code ignored;
  // A branch or a tag is a file with its commit's hash.
  if (const auto ref = repository / "refs" / revision;
      std::filesystem::is_regular_file(ref, ignored))
    revision = detail::trimmed(detail::read_text(ref, 1));
  auto folder = repository / "snapshots" / revision;
  if (!is_hub_word(revision) || !std::filesystem::is_directory(folder, ignored))
    return std::nullopt;
  return folder;
}

}  // namespace tandem::models
