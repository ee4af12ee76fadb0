#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "tandem/world.h"

namespace tandem::cli {

struct Finding {
  enum class Verdict : std::uint8_t { kFine, kWarning, kFailure };

  Verdict verdict = Verdict::kFine;
  std::string fact;
  /// What to do, unless it is fine.
  std::string advice;
};
using Findings = std::vector<Finding>;

// All ranks call each check, and all come to the same verdicts.
Findings check_ranks(World& world);
Findings check_libraries(World& world);
Findings check_collectives(World& world);
Findings check_kernels(World& world);
Findings check_training(World& world);
Findings check_folder(World& world, const std::filesystem::path& folder);

// What the other checks need of libtorch, which their files do not include.
struct TorchVersions {
  std::string built_for;
  std::string loaded;
};
TorchVersions torch_versions();
std::shared_ptr<void> allocate_on_device(const World& world, std::size_t bytes);

}  // namespace tandem::cli
