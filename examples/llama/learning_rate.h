#pragma once

#include <cstdint>

#include "flags.h"

namespace llama {

/// A linear warm-up, then a constant or half a cosine.
class LearningRate {
 public:
  /// `width` is the model's, on which the default depends.
  LearningRate(const Flags& flags, std::int64_t width);
  /// Steps count from 1.
  double at(std::int64_t step) const;

 private:
  double peak_;
  double floor_;
  std::int64_t warmup_;
  std::int64_t steps_;
};

}  // namespace llama
