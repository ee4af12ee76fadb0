#include "data/storage/role.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>
#include "io/text.h"

namespace tandem::detail {
namespace {

std::vector<std::string> words_in(std::string_view name) {
  std::vector<std::string> words;
  std::string word;
  for (const char c : std::string(name) + '.') {
    if (is_letter(c)) {
      word += lower_case(c);
    } else if (!word.empty()) {
      words.push_back(std::exchange(word, {}));
    }
  }
  return words;
}

Role role_of_word(const std::string& word) {
  if (word == "train" || word == "training") return Role::kTraining;
  if (word == "val" || word == "valid" || word == "validation") return Role::kValidation;
  if (word == "dev" || word == "eval") return Role::kDevelopment;
  return word == "test" ? Role::kTest : Role::kUnnamed;
}

// As "val", "wiki-test" and "val_set" do, and "test_run" and "train_test" do not.
bool names_held_out_split(std::vector<std::string> words) {
  constexpr std::string_view kFillers[] = {"set", "split", "data", "dataset", "shards", "tokens"};
  std::erase_if(words, [&](const auto& word) { return std::ranges::count(kFillers, word) > 0; });
  return !words.empty() && is_held_out(role_of_word(words.back())) &&
         std::ranges::count(words, Role::kTraining, role_of_word) == 0;
}

// launch/tokenize names its shards "train_00000.npy" and so on, whatever they are for.
bool is_default_name(std::string_view name) {
  if (name.ends_with(".gz")) name.remove_suffix(3);
  return name.starts_with("train_") && name.ends_with(".npy") &&
         name.find_first_not_of("0123456789", 6) == name.size() - 4;
}

}  // namespace

Role role_in(std::string_view path) {
  Role role = Role::kUnnamed;
  bool is_in_split = false;
  while (!path.empty()) {
    const auto name = path.substr(0, path.find('/'));
    path.remove_prefix(std::min(path.size(), name.size() + 1));
    const auto words = words_in(name);
    const bool stays_held_out = is_held_out(role) && (is_in_split || is_default_name(name));
    for (const auto& word : words) {
      const Role said = role_of_word(word);
      if (is_held_out(said) || (said == Role::kTraining && !stays_held_out)) role = said;
    }
    is_in_split = is_in_split || names_held_out_split(words);
  }
  return role;
}

}  // namespace tandem::detail
