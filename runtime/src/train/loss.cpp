#include "tandem/train/loss.h"

#include "tandem/error.h"

namespace tandem::train {
namespace {

/// The sum of `values`, of [samples, ...], in fp32 or wider.
at::Tensor sum_over_samples(const at::Tensor& values, const at::Tensor& sample_weights) {
  auto by_sample = values.to(values.scalar_type() == at::kDouble ? at::kDouble : at::kFloat);
  if (by_sample.dim() > 1) by_sample = by_sample.flatten(1).sum(1);
  return by_sample.dot(sample_weights.to(by_sample.options()));
}

}  // namespace

Loss summed(Loss loss, const at::Tensor& sample_weights) {
  const auto& value = loss.value;
  const auto& weight = loss.weight;
  if (!loss.deferred && !value.defined()) throw Error("[Loss] the tensor is undefined");
  if (loss.deferred || value.dim() == 0) {
    if (weight.defined() && weight.numel() == 1) return loss;
    throw Error(
        "[Loss] a single number needs a single weight. Return the losses of each sample, with no "
        "mean or sum over the batch; or return {sum, weight}, both times batch.weights()");
  }
  if (value.size(0) != sample_weights.numel()) {
    throw Error("[Loss] the shape is ", value.sizes(), ", but there are ", sample_weights.numel(),
                " samples; keep them as the first dimension, or return {sum, weight}");
  }
  if (!weight.defined()) {
    const auto each = value.numel() / value.size(0);
    return {sum_over_samples(value, sample_weights), sample_weights.sum(at::kDouble) * each};
  }
  if (weight.sizes() != value.sizes()) {
    throw Error("[Loss] the values have shape ", value.sizes(), " but their weights ",
                weight.sizes(), "; give both the same, as expand_as does");
  }
  // What a mask leaves out need not be finite.
  const auto wide = value.to(c10::promoteTypes(value.scalar_type(), at::kFloat));
  return {sum_over_samples(wide.masked_fill(weight == 0, 0) * weight, sample_weights),
          sum_over_samples(weight.detach().to(at::kDouble), sample_weights)};
}

}  // namespace tandem::train
