#include "tandem/train/learning_rate.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "io/text.h"

namespace tandem::train {

LearningRate::LearningRate(const Flags& flags)
    : peak_(flags.lr.value_or(1e-3)),
      floor_(flags.schedule == "constant" ? peak_ : flags.min_lr.value_or(peak_ / 10)),
      warmup_(flags.warmup.value_or(flags.steps / 20)),
      steps_(flags.steps),
      stable_until_(warmup_),
      is_linear_(flags.schedule == "linear" || flags.schedule == "wsd") {
  if (!is_linear_ && flags.schedule != "constant" && flags.schedule != "cosine")
    throw Error("--schedule is '", flags.schedule, "'; use cosine, linear, wsd or constant");
  if (floor_ > peak_) throw Error("--min-lr ", floor_, " is above --lr ", peak_);
  if (flags.schedule != "wsd") return;
  if (flags.decay_steps && *flags.decay_steps > steps_ - warmup_) {
    throw Error("--decay-steps ", *flags.decay_steps, " and a warm-up of ", warmup_,
                " are more than the run's ", steps_, " steps; shorten one of them");
  }
  stable_until_ = std::max(warmup_, steps_ - flags.decay_steps.value_or((steps_ + 4) / 5));
}

double LearningRate::at(std::int64_t step) const {
  if (step <= warmup_) return peak_ * static_cast<double>(step) / static_cast<double>(warmup_);
  if (step > steps_) return floor_;
  if (step <= stable_until_) return peak_;
  const double progress =
      static_cast<double>(step - stable_until_) / static_cast<double>(steps_ - stable_until_);
  if (is_linear_) return floor_ + ((peak_ - floor_) * (1 - progress));
  return floor_ + ((peak_ - floor_) * (1 + std::cos(std::numbers::pi * progress)) / 2);
}

std::string LearningRate::describe() const {
  const auto how = is_linear_ ? detail::concat(" linearly from step ", stable_until_) : "";
  const auto fall = detail::concat(", falling", how, " to ", floor_, " at step ", steps_);
  return detail::concat(peak_, " after a warm-up of ", warmup_, " steps",
                        floor_ < peak_ ? fall : "");
}

}  // namespace tandem::train
