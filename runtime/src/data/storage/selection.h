#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "data/storage/role.h"
#include "data/storage/storage.h"
#include "tandem/held_out.h"

namespace tandem::detail {

/// Indices of files.
struct Selection {
  std::vector<std::size_t> taken;
  std::vector<std::size_t> validation;
};

/// Which of the `files` that `pattern` gave make a data set, by their `roles`. Throws if it would
/// train on held-out files that nobody has named. `dataset` is for the log.
Selection select_files(std::span<const Found> files, std::span<const Role> roles, HeldOut held_out,
                       const std::string& pattern, std::string_view dataset);

}  // namespace tandem::detail
