#pragma once

#include <cstdint>
#include <string>

#include "tandem/train/flags.h"

namespace tandem::train {

/// A linear warm-up, and then the schedule: "cosine", "linear", "constant", or "wsd", which is
/// constant until a linear decay over the last steps. All calls are local.
class LearningRate {
 public:
  /// From `lr`, `min_lr`, `schedule`, `warmup`, `decay_steps` and `steps`.
  explicit LearningRate(const Flags& flags);

  /// Steps count from 1. After the last, the rate stays as it is.
  double at(std::int64_t step) const;
  /// The same words for the same rates.
  std::string describe() const;

 private:
  double peak_;
  double floor_;
  std::int64_t warmup_;
  std::int64_t steps_;
  /// The last step at the peak.
  std::int64_t stable_until_;
  bool is_linear_;
};

}  // namespace tandem::train
