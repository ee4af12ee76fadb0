#pragma once

namespace tandem::detail {

/// What a step did, as the device writes it. Flags are 0 or 1.
struct StepResult {
  double loss;
  double weight;
  double grad_norm;
  double loss_scale;
  double not_finite;
  /// The weights of its losses added up to 0.
  double empty;
  /// A checksum showed a write to the model's weights that the engine was not told of.
  double untracked_write;

  bool skipped() const { return not_finite != 0 || empty != 0 || untracked_write != 0; }
};

}  // namespace tandem::detail
