#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <vector>

// The arithmetic of the fast layers and of the update, outside autograd. Each operation has one
// signature, and an implementation in libtorch/, which is the reference, in cuda/, and maybe in
// cpu/.
namespace tandem::detail::kernels {

using Tensors = std::vector<at::Tensor>;

struct NormOperands {
  at::Tensor x;
  at::Tensor gain;
  double eps;
};

/// Where a gradient is written or added: contiguous, and fp32 or wider. Undefined if none is
/// wanted.
struct Destination {
  at::Tensor place;
  bool adds = false;
};

struct InputGradient {
  at::Tensor dx;
  /// The forward's result, if it was to be recomputed. It may have taken the memory of `dy`.
  at::Tensor y;
};

/// Contiguous fp32 slices, none empty, with what an optimizer keeps for them.
struct UpdateOperands {
  Tensors weights;
  Tensors gradients;
  /// AdamW's two moments and AMSGrad's maximum, or SGD's momentum. Those not in use are empty.
  std::array<Tensors, 3> state;
  /// AdamW's counts.
  Tensors steps;
  /// On the device: what to divide the gradients by, and 1 to do nothing.
  at::Tensor divisor;
  at::Tensor skip;
};

struct AdamWSettings {
  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
};

struct SgdSettings {
  double lr;
  double momentum;
  double weight_decay;
  bool nesterov;
};

struct Table {
  /// Along the last dimension. With a `branch` it fills `sum`, which is contiguous, with
  /// x + branch, and normalises that.
  at::Tensor (*norm)(const NormOperands& in, const at::Tensor& branch, const at::Tensor& sum);
  /// `d_stream`, if defined, is added to the input's gradient.
  InputGradient (*norm_backward)(const NormOperands& in, const at::Tensor& dy,
                                 const at::Tensor& d_stream, const Destination& d_gain,
                                 bool recomputes);
  at::Tensor (*swiglu)(const at::Tensor& x);
  InputGradient (*swiglu_backward)(const at::Tensor& x, const at::Tensor& dy, bool recomputes);
  /// Up to three tensors of [batch, heads, length, size], of which a third is only copied. The last
  /// strides of `to` are 1. With `backward` it applies the rotation's transpose.
  void (*rotary)(at::TensorList from, const at::Tensor& cos, const at::Tensor& sin, bool backward,
                 at::TensorList to);
  /// Writes each row's loss. If there are `scales`, the logits are replaced by their gradient times
  /// those. The logits' rows may lie apart, and all else is contiguous.
  void (*cross_entropy)(const at::Tensor& logits, const at::Tensor& targets,
                        std::int64_t ignore_index, const at::Tensor& scales,
                        const at::Tensor& losses);
  /// The sum of the squares of one or more flat fp32 tensors, none empty, as an fp64 scalar.
  at::Tensor (*squared_norm)(at::TensorList gradients);
  /// These may overwrite the gradients.
  void (*adamw)(const UpdateOperands& operands, const AdamWSettings& settings);
  void (*sgd)(const UpdateOperands& operands, const SgdSettings& settings);
};

const Table& libtorch_table();
/// For fp32 and bf16.
const Table& cpu_table();
/// For fp32, bf16 and fp16.
const Table& cuda_table();

/// The kernels for tensors of this device and dtype. A GPU's are checked at the first call.
Table table_for(const at::Tensor& like);

/// Writes or adds `gradient`, if it is wanted.
void deliver(const at::Tensor& gradient, const Destination& to);

}  // namespace tandem::detail::kernels
