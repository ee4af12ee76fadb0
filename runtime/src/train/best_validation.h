#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tandem/train/trainer.h"

namespace tandem::detail {

/// For --keep-best: the best validation of a run so far, over all of its jobs. Calls are local
/// unless they say otherwise.
class BestValidation {
 public:
  /// The name under which checkpoints hold `record`.
  static constexpr const char* kEntry = "keep-best";

  /// `basis` names all else that the metric's values depend on, such as the validation data.
  BestValidation(const train::BestMetric& by, const std::string& basis);

  /// The whole state, to save and to resume.
  std::string& record() { return record_; }
  /// Forgets a resumed best that was measured in another way, and says whether it did.
  bool forget_if_incomparable();
  /// Whether the validation of `step` is the new best, by rank 0's `metrics`. One that is not
  /// finite never is. All ranks call it.
  bool improves(World& world, std::int64_t step, const train::Metrics& metrics);

  std::optional<std::int64_t> step() const;
  /// Such as "step 40, with val_loss 1.25".
  std::string describe() const;

 private:
  std::string field(std::size_t index) const;

  std::string key_;
  bool highest_;
  std::string basis_;
  /// The step, the value and the basis, with spaces between them; or empty.
  std::string record_;
};

}  // namespace tandem::detail
