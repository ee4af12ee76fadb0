#include "engine/loss_history.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <iterator>
#include <sstream>
#include <type_traits>
#include <utility>

#include "engine/step_result.h"
#include "io/text.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

// How many recent losses the median covers, and the fewest for which it is trusted.
constexpr std::int64_t kWindow = 15;
constexpr std::int64_t kFewest = 5;
// The tolerance in units of the noise. With normal noise, about one step in a hundred exceeds it.
constexpr double kNoiseFactor = 4;
// A run has diverged after so many steps in a row that are so many tolerances off.
constexpr std::int64_t kFarSteps = 3;
constexpr double kFarFactor = 4;

double median(std::vector<double> values) {
  const auto middle = values.begin() + ((std::ssize(values) - 1) / 2);
  std::ranges::nth_element(values, middle);
  return *middle;
}

double median_change(const std::vector<double>& values) {
  std::vector<double> changes;
  for (std::size_t i = 1; i < values.size(); ++i)
    changes.push_back(std::abs(values[i] - values[i - 1]));
  return median(std::move(changes));
}

const std::string& text_at(const LossHistory::Texts& texts, const char* name) {
  const auto found = texts.find(name);
  if (found == texts.end()) throw Error("the history of its losses lacks '", name, "'");
  return found->second;
}

template <typename Number>
Number parse(const char* name, const std::string& text) {
  const auto number = to_number<Number>(text);
  if (!number || (std::is_integral_v<Number> && *number < 0))
    throw Error("the history of its losses has '", text, "' as '", name, "'");
  return *number;
}

}  // namespace

template <typename Self, typename Visit>
void LossHistory::for_each_number(Self& self, const Visit& visit) {
  visit("steps", self.steps_);
  visit("updates", self.updates_);
  visit("skipped", self.skipped_);
  visit("last_good_step", self.last_good_step_);
  visit("far_off", self.far_off_);
  visit("noise_samples", self.noise_samples_);
  visit("first_loss", self.first_);
  visit("best_loss", self.best_);
  visit("noise", self.noise_);
  visit("last_loss", self.last_);
}

LossHistory::LossHistory(const Texts& texts) {
  for_each_number(*this, [&]<typename Number>(const char* name, Number& number) {
    number = parse<Number>(name, text_at(texts, name));
  });
  std::istringstream words(text_at(texts, "recent_losses"));
  for (std::string word; std::ssize(recent_) < kWindow && words >> word;)
    recent_.push_back(parse<double>("recent_losses", word));
}

LossHistory LossHistory::unrecorded(std::int64_t steps, std::int64_t skipped_in_a_row) {
  LossHistory history;
  history.skipped_ = skipped_in_a_row;
  history.updates_ = std::max<std::int64_t>(steps - skipped_in_a_row, 0);
  return history;
}

LossHistory::Texts LossHistory::texts() const {
  Texts texts;
  for_each_number(*this,
                  [&](const char* name, auto number) { texts[name] = format_exact(number); });
  std::vector<std::string> recent(recent_.size());
  std::ranges::transform(recent_, recent.begin(), format_exact<double>);
  texts["recent_losses"] = join(recent, " ");
  return texts;
}

void LossHistory::add(const StepResult& result) {
  ++(result.skipped() ? skipped_ : updates_);
  if (result.empty != 0) return;
  ++steps_;
  last_ = result.loss;
  if (!result.skipped()) {
    add_loss(result.loss);
  } else if (!std::isfinite(result.loss) || result.loss_scale <= 1) {
    ++far_off_;  // but an overflow while fp16's loss scale is still falling is normal
  }
}

void LossHistory::add_loss(double loss) {
  if (recent_.empty()) first_ = best_ = loss;
  if (std::ssize(recent_) == kWindow) recent_.erase(recent_.begin());
  recent_.push_back(loss);
  // Before the noise is known, a high median may only mean that the first loss was a low one.
  const bool knows_noise = noise_samples_ > 0;
  const double level = median(recent_);
  const double far = std::max(kFarFactor * tolerance(), knows_noise ? 0 : std::abs(best_));
  far_off_ = loss - best_ > far ? far_off_ + 1 : 0;
  // The median keeps one easy batch from making diverged weights look good.
  if ((knows_noise ? std::max(loss, level) : loss) > best_ + tolerance()) return;
  // Nor may such a batch make a diverged level the first baseline.
  const bool has_level = std::ssize(recent_) >= kFewest;
  if (!knows_noise && has_level &&
      level - best_ > std::max(margin(), kNoiseFactor * median_change(recent_))) {
    return;
  }

  last_good_step_ = steps_;
  if (!has_level) return;
  best_ = knows_noise ? std::min(best_, level) : level;
  // Noise that grows with a rising loss must not widen the tolerance ahead of it.
  if (noise_samples_ >= 2 * kWindow && level > best_ + margin()) return;
  ++noise_samples_;
  const auto samples = static_cast<double>(std::min(noise_samples_, kWindow));
  noise_ += (median_change(recent_) - noise_) / samples;
}

void LossHistory::reset_baseline() {
  far_off_ = noise_samples_ = 0;
  noise_ = 0;
  recent_.clear();
}

// Neither the size of a loss nor its fall so far is a scale by itself: a loss may be near zero or
// have a large offset, and may have fallen by orders of magnitude or not at all.
double LossHistory::margin() const {
  const double size = std::abs(best_);
  const double fall = first_ - best_;
  return std::max(0.001 * fall, std::min(0.1 * size, std::max(0.25 * fall, 0.02 * size)));
}

double LossHistory::tolerance() const { return std::max(margin(), kNoiseFactor * noise_); }

bool LossHistory::has_diverged() const {
  if (far_off_ >= kFarSteps) return true;
  if (steps_ - last_good_step_ < kWindow || recent_.empty()) return false;
  const double rise = median(recent_) - best_;
  const double fall = first_ - best_;
  const bool has_unlearned = fall > tolerance() && rise > fall / 2;
  return rise > tolerance() && (has_unlearned || rise > 0.1 * std::abs(best_));
}

std::string LossHistory::describe() const {
  if (steps_ == 0) return "no loss is recorded";
  if (!std::isfinite(last_)) return "the loss is not finite";
  if (recent_.empty() || recent_.back() != last_) return "the gradient is not finite";
  return concat("the loss is ", last_, ", and its best level was ", best_);
}

}  // namespace tandem::detail
