#include "tandem/train/learning_rate.h"

#include <cmath>
#include <numbers>

#include "io/text.h"

namespace tandem::train {

LearningRate::LearningRate(const Flags& flags)
    : peak_(flags.lr.value_or(1e-3)),
      floor_(flags.schedule == "constant" ? peak_ : flags.min_lr.value_or(peak_ / 10)),
      warmup_(flags.warmup.value_or(flags.steps / 20)),
      steps_(flags.steps) {
  if (flags.schedule != "constant" && flags.schedule != "cosine")
    throw Error("--schedule is '", flags.schedule, "'; use cosine or constant");
  if (floor_ > peak_) throw Error("--min-lr ", floor_, " is above --lr ", peak_);
}

double LearningRate::at(std::int64_t step) const {
  if (step <= warmup_) return peak_ * static_cast<double>(step) / static_cast<double>(warmup_);
  if (step > steps_) return floor_;
  const double progress =
      static_cast<double>(step - warmup_) / static_cast<double>(steps_ - warmup_);
  return floor_ + ((peak_ - floor_) * (1 + std::cos(std::numbers::pi * progress)) / 2);
}

std::string LearningRate::describe() const {
  const auto fall = detail::concat(", falling to ", floor_, " at step ", steps_);
  return detail::concat(peak_, " after a warm-up of ", warmup_, " steps",
                        floor_ < peak_ ? fall : "");
}

}  // namespace tandem::train
