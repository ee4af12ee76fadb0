#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>

namespace tandem::detail {

/// What a file's or folder's name says that it is for.
enum class Role : std::uint8_t { kUnnamed, kTraining, kValidation, kDevelopment, kTest };

/// The path's last word that names a role decides: "test_run/fineweb_val_0.bin" is for validation.
/// But tools write "train" by default, so that word does not overrule a held-out folder, as in
/// "val/train-0.tar".
Role role_in(std::string_view path);

inline bool is_held_out(Role role) { return role != Role::kUnnamed && role != Role::kTraining; }

inline constexpr std::string_view kTarSuffixes[] = {".tar", ".tar.gz", ".tgz"};

inline bool is_tar(std::string_view name) {
  return std::ranges::any_of(kTarSuffixes, [&](auto suffix) { return name.ends_with(suffix); });
}

}  // namespace tandem::detail
