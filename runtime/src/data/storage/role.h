#pragma once

#include <algorithm>
#include <cctype>
#include <cstdint>
#include <string>
#include <string_view>

namespace tandem::detail {

/// What a file's or folder's name says that it is for.
enum class Role : std::uint8_t { kUnnamed, kTraining, kValidation, kDevelopment, kTest };

/// The last word of the name that says anything decides, as in "test_run/fineweb_val_0.bin".
inline Role role_in(std::string_view name) {
  Role role = Role::kUnnamed;
  std::string word;
  for (const unsigned char c : std::string(name) + '.') {
    if (std::isalpha(c) != 0) {
      word += static_cast<char>(std::tolower(c));
      continue;
    }
    if (word == "train" || word == "training") role = Role::kTraining;
    if (word == "val" || word == "valid" || word == "validation") role = Role::kValidation;
    if (word == "dev" || word == "eval") role = Role::kDevelopment;
    if (word == "test") role = Role::kTest;
    word.clear();
  }
  return role;
}

inline bool is_held_out(Role role) { return role != Role::kUnnamed && role != Role::kTraining; }

inline constexpr std::string_view kTarSuffixes[] = {".tar", ".tar.gz", ".tgz"};

inline bool is_tar(std::string_view name) {
  return std::ranges::any_of(kTarSuffixes, [&](auto suffix) { return name.ends_with(suffix); });
}

}  // namespace tandem::detail
