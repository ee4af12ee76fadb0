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
  /// What is added to the gain.
  double gain_offset = 0;
};

struct QkNormOperands {
  /// [batch, length, channels]: the heads of query, key and value.
  at::Tensor joined;
  std::int64_t size;
  std::int64_t key_heads;
  /// Of query and key: both [size], or as wide as those are.
  std::array<at::Tensor, 2> gains;
  double eps;
  double gain_offset;
  /// As for `rotary`.
  at::Tensor cos;
  at::Tensor sin;
};

/// Logits are multiplied by `scale`, and then become cap * tanh(logit / cap) unless `cap` is 0.
struct LogitTransform {
  bool is_identity() const { return scale == 1 && cap == 0; }

  double scale = 1;
  double cap = 0;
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
  at::Tensor (*geglu)(const at::Tensor& x);
  InputGradient (*geglu_backward)(const at::Tensor& x, const at::Tensor& dy, bool recomputes);
  /// Up to three tensors of [batch, heads, length, size], of which a third is only copied. The last
  /// strides of `to` are 1. With `backward` it applies the rotation's transpose. The tables
  /// are [length, width] or [batch, length, width]. What a head has past that width is copied, and
  /// all of it if they are undefined.
  void (*rotary)(at::TensorList from, const at::Tensor& cos, const at::Tensor& sin, bool backward,
                 at::TensorList to);
  /// Query, key and value as from `empty_heads`, the first two normalised and then rotated.
  Tensors (*qk_norm)(const QkNormOperands& in);
  /// From the gradients of those three to that of the joined tensor.
  at::Tensor (*qk_norm_backward)(const QkNormOperands& in, at::TensorList gradients,
                                 const std::array<Destination, 2>& d_gains);
  /// Writes each row's loss. If there are `scales`, the logits are replaced by their gradient times
  /// those. The logits' rows may lie apart, and all else is contiguous.
  void (*cross_entropy)(const at::Tensor& logits, const at::Tensor& targets,
                        std::int64_t ignore_index, const at::Tensor& scales,
                        const at::Tensor& losses, const LogitTransform& transform);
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

/// Views of query, key and value, each as [batch, heads, length, size].
Tensors split_heads(const at::Tensor& joined, std::int64_t size, std::int64_t key_heads);
/// Laid out token by token, which is how attention then lays out its result.
Tensors empty_heads(const Tensors& like);

/// The two operations of these names, from the table's norm and rotary.
Tensors qk_norm_in_steps(const Table& table, const QkNormOperands& in);
at::Tensor qk_norm_backward_in_steps(const Table& table, const QkNormOperands& in,
                                     at::TensorList gradients,
                                     const std::array<Destination, 2>& d_gains);

}  // namespace tandem::detail::kernels
