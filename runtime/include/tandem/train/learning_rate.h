#pragma once

#include <cstdint>
#include <string>

#include "tandem/train/flags.h"

namespace tandem::train {

/// A linear warm-up, then a constant or half a cosine. All calls are local.
class LearningRate {
 public:
  /// From `lr`, `min_lr`, `schedule`, `warmup` and `steps`.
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
};

}  // namespace tandem::train
