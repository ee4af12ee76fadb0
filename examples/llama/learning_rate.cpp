#include "learning_rate.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace llama {

LearningRate::LearningRate(const Flags& flags, std::int64_t width)
    : peak_(flags.lr.value_or(std::min(3e-3, 0.4 / static_cast<double>(width)))),
      floor_(flags.schedule == "constant" ? peak_ : flags.min_lr.value_or(peak_ / 10)),
      warmup_(flags.warmup.value_or(flags.steps / 20)),
      steps_(flags.steps) {
  if (floor_ > peak_) throw tandem::Error("--min-lr ", floor_, " is above --lr ", peak_);
}

double LearningRate::at(std::int64_t step) const {
  if (step <= warmup_) return peak_ * static_cast<double>(step) / static_cast<double>(warmup_);
  const double progress =
      static_cast<double>(step - warmup_) / static_cast<double>(steps_ - warmup_);
  return floor_ + ((peak_ - floor_) * (1 + std::cos(std::numbers::pi * progress)) / 2);
}

}  // namespace llama
