#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <utility>

#include "tandem/nn.h"

namespace tandem::train {

/// What a loss function returns. A step's loss is the sum of all losses over the sum of all
/// weights, of all micro-batches and ranks. All calls are local.
///
/// Some samples only fill a batch, and have weight 0 in `Batch::weights`: at the end of the
/// validation data, in place of a bad sample, and in a run that resumes on ranks that do not divide
/// its batches. Return losses by sample, and the Trainer leaves those out. A sum must do so itself.
///
/// On split sequences each rank returns the losses of its part. Without weights they have shape
/// [samples, positions, ...], and the Trainer leaves out the padding that the split has added.
struct Loss {
  /// Losses of shape [samples, ...], each of weight 1.
  Loss(at::Tensor losses)  // NOLINT(google-explicit-constructor)
      : value(std::move(losses)) {}
  /// Losses of shape [samples, ...] and their weights, such as a mask, in the same shape; or a sum
  /// and the sum of its weights, with no dimensions.
  Loss(at::Tensor losses, at::Tensor weights)
      : value(std::move(losses)), weight(std::move(weights)) {}
  /// A sum whose cross-entropies are computed during backward, and the sum of its weights.
  Loss(nn::DeferredLoss sum, at::Tensor sum_of_weights)
      : weight(std::move(sum_of_weights)), deferred(std::move(sum)) {}

  at::Tensor value;
  at::Tensor weight;
  std::optional<nn::DeferredLoss> deferred;
};

/// The same loss as a sum and the sum of its weights, in which each sample counts by its entry in
/// `sample_weights`. Throws unless the shapes are those of one of the constructors. Local.
Loss summed(Loss loss, const at::Tensor& sample_weights);

}  // namespace tandem::train
