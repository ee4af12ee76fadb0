#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "tandem/world.h"

namespace tandem::detail::doctor {

enum class Verdict : std::uint8_t { kFine, kWarning, kFailure };

/// One line of the doctor's output.
struct Finding {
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

/// Checks attention on a GPU at the usual head sizes. `kernels::faults` then lists what failed.
/// Local.
void check_attention(c10::Device gpu, c10::ScalarType dtype);

}  // namespace tandem::detail::doctor
