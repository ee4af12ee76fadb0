#pragma once

#include <cstdint>

namespace tandem {

/// What a loader does with the samples at the end of an epoch that do not fill a step.
enum class LastBatch : std::uint8_t {
  /// Leaves them out, and says so once in the log.
  kDrop,
  /// Fills the step with samples of weight 0, so that each sample counts exactly once.
  kFill,
  /// Fills the step from the next epoch.
  kWrap,
};

}  // namespace tandem
