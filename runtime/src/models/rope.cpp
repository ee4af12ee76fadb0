#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "tandem/error.h"

namespace tandem::models {
namespace {

constexpr double kFullTurn = 2 * std::numbers::pi;

// Llama 3 and YaRN blend each frequency with that divided by the factor. These two give the share
// that stays as it is: all of a wave that turns often in the original context, none of a slow one.

double llama3_share(const RopeScaling& scaling, double frequency) {
  const double turns = scaling.original_max_position_embeddings * frequency / kFullTurn;
  return std::clamp(
      (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor), 0.0,
      1.0);
}

double yarn_share(const RopeScaling& scaling, double theta, double size, double pair) {
  const auto pair_that_turns = [&](double times) {
    return size * std::log(scaling.original_max_position_embeddings / (times * kFullTurn)) /
           (2 * std::log(theta));
  };
  const double fast = pair_that_turns(scaling.beta_fast);
  const double slow = pair_that_turns(scaling.beta_slow);
  const double first = std::max(scaling.truncate ? std::floor(fast) : fast, 0.0);
  const double last = std::min(scaling.truncate ? std::ceil(slow) : slow, size - 1);
  return 1 - std::clamp((pair - first) / (first == last ? 0.001 : last - first), 0.0, 1.0);
}

double frequency_scale(const RopeScaling& scaling, double theta, std::int64_t size,
                       std::int64_t pair, double frequency, bool is_long) {
  double kept = 0;
  switch (scaling.rope_type) {
    case RopeType::kLongRope:
      return 1 / (is_long ? scaling.long_factor : scaling.short_factor).at(pair);
    case RopeType::kLlama3: kept = llama3_share(scaling, frequency); break;
    case RopeType::kYarn:
      kept = yarn_share(scaling, theta, static_cast<double>(size), static_cast<double>(pair));
      break;
    case RopeType::kLinear: break;
  }
  return kept + ((1 - kept) / scaling.factor);
}

}  // namespace

void check_rope(const Rope& rope, std::int64_t size) {
  const auto scaling = rope.scaling.value_or(RopeScaling());
  for (const auto& [name, value] :
       {std::pair{"rope_theta", rope.theta},
        {"factor", scaling.factor},
        {"low_freq_factor", scaling.low_freq_factor},
        {"original_max_position_embeddings", scaling.original_max_position_embeddings},
        {"attention_factor", scaling.attention_factor},
        {"beta_fast", scaling.beta_fast},
        {"beta_slow", scaling.beta_slow}}) {
    if (!(value > 0) || std::isinf(value))
      throw Error(name, " is ", value, "; use a positive number");
  }
  if (!(scaling.high_freq_factor > scaling.low_freq_factor))
    throw Error("high_freq_factor must be above low_freq_factor");
  if (scaling.rope_type == RopeType::kYarn && rope.theta <= 1)
    throw Error("rope_theta is ", rope.theta, "; yarn needs one above 1");
  if (scaling.rope_type != RopeType::kLongRope) return;
  for (const auto& [name, factors] :
       {std::pair{"short_factor", &scaling.short_factor}, {"long_factor", &scaling.long_factor}}) {
    if (std::ssize(*factors) != size / 2 ||
        !std::ranges::all_of(*factors, [](double each) { return each > 0; })) {
      throw Error(name, " has ", factors->size(), " numbers; use ", size / 2,
                  " positive ones, one for each rotary pair");
    }
  }
}

std::vector<float> rope_frequencies(const Rope& rope, std::int64_t size, bool is_long) {
  std::vector<float> frequencies;
  for (std::int64_t i = 0; i < size; i += 2) {
    double frequency = std::pow(rope.theta, -static_cast<double>(i) / static_cast<double>(size));
    if (rope.scaling)
      frequency *= frequency_scale(*rope.scaling, rope.theta, size, i / 2, frequency, is_long);
    frequencies.push_back(static_cast<float>(frequency));
  }
  return frequencies;
}

double rope_amplitude(const Rope& rope) {
  if (!rope.scaling) return 1;
  const auto type = rope.scaling->rope_type;
  return type == RopeType::kYarn || type == RopeType::kLongRope ? rope.scaling->attention_factor
                                                                : 1;
}

}  // namespace tandem::models
