#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace tandem::detail {

struct StepResult;

/// Detects divergence from an engine's losses. It depends on the steps' results alone, so it is the
/// same on all ranks, and in a resumed run as in an unbroken one.
///
/// A step is good if its loss, and the median of the latest ones, are within a tolerance of the
/// lowest such median so far. A loss is computed before its step's update, so a good step shows
/// only that checkpoints from before that step are healthy.
class LossHistory {
 public:
  using Texts = std::map<std::string, std::string>;

  LossHistory() = default;
  /// From `texts()`. Throws if a value is missing or no number.
  explicit LossHistory(const Texts& texts);
  /// For weights that were trained before any history was kept.
  static LossHistory unrecorded(std::int64_t steps, std::int64_t skipped_in_a_row);
  Texts texts() const;

  void add(const StepResult& result);
  /// Forgets the level of the losses, for new data whose losses may be higher.
  void reset_baseline();

  /// The steps whose weight was above 0, skipped or not.
  std::int64_t steps() const { return steps_; }
  /// Counted like `steps`; 0 for none.
  std::int64_t last_good_step() const { return last_good_step_; }
  bool ends_well() const { return last_good_step_ == steps_; }
  /// Whether the latest losses are too bad, or have been bad for too long, to be noise.
  bool has_diverged() const;
  /// Whether the last step was good, or within what noise causes now and then.
  bool seems_healthy() const { return far_off_ == 0 && !has_diverged(); }
  bool skipped_all() const { return skipped_ > 0 && updates_ == 0; }
  /// Such as "the loss is 212, and was 2.9 at best".
  std::string describe() const;

 private:
  /// Calls `visit` with the name of each number, and the member.
  template <typename Self, typename Visit>
  static void for_each_number(Self& self, const Visit& visit);
  void add_loss(double loss);
  /// The part of the tolerance that does not depend on noise.
  double margin() const;
  double tolerance() const;

  std::int64_t steps_ = 0;
  std::int64_t updates_ = 0;
  std::int64_t skipped_ = 0;
  std::int64_t last_good_step_ = 0;
  /// Steps in a row whose losses were several tolerances off, or not finite.
  std::int64_t far_off_ = 0;
  /// How often `noise_` has been measured. Until the first, `best_` is the first loss.
  std::int64_t noise_samples_ = 0;
  double first_ = 0;
  double best_ = 0;
  /// The typical difference between one loss and the next.
  double noise_ = 0;
  double last_ = 0;
  /// The losses of the latest steps that were not skipped, oldest first.
  std::vector<double> recent_;
};

}  // namespace tandem::detail
