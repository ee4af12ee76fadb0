#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

// The arithmetic of the fast layers and of the update, outside autograd. Each operation has one
// signature, and an implementation in libtorch/, which is the reference, in cuda/, and maybe in
// cpu/.
//
// An `amax` is an fp32 scalar on the device, as from `new_amax`. An operation raises it to the
// largest magnitude in a tensor as that is stored, or leaves that out if it is undefined. Its bits
// order as int32 does, with NaN above infinity, so ranks must take their maximum as int32.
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

/// Names the random bits that round a flat tensor stochastically. They are a hash of `key`,
/// `tensor` and an element's index, which starts at `first`, and the same in every implementation.
struct RandomBits {
  std::uint64_t key = 0;
  std::int64_t first = 0;
  /// In an update, 0 for the weights and 1 + i for `state[i]`.
  int tensor = 0;
};

/// Where a slice lies: the key of its parameter, and its first element's index in that.
struct SliceOrigin {
  std::uint64_t key = 0;
  std::int64_t first = 0;
};

/// Contiguous slices, none empty, with what an optimizer keeps for them. All are fp32, or all bf16
/// but for the scalars. No result depends on where a slice is cut, if that is at a multiple of 64.
struct UpdateOperands {
  Tensors weights;
  Tensors gradients;
  /// AdamW's two moments and AMSGrad's maximum, or SGD's momentum. Those not in use are empty.
  std::array<Tensors, 3> state;
  /// AdamW's counts. Each call adds 1 to each, unless it skips.
  Tensors steps;
  /// On the device: what to divide the gradients by, and 1 to do nothing.
  at::Tensor divisor;
  at::Tensor skip;
  /// For bf16, which is computed in fp32. Slice i is rounded with the bits of
  /// `{mix_keys(step_key, origins[i].key), origins[i].first}`.
  std::vector<SliceOrigin> origins;
  std::uint64_t step_key = 0;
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

/// A matrix of [rows, width] in E4M3. Copies that were not asked for are undefined.
struct Fp8Copies {
  /// [rows, width], contiguous.
  at::Tensor straight;
  /// [width, rows rounded up to a multiple of 16], contiguous, and padded with zeros.
  at::Tensor transposed;
  /// An fp32 scalar that takes the bytes back to the values. NaN if the amax is not finite.
  at::Tensor inverse_scale;
};

/// Slices of weights, each of which counts as rounded to bf16 first. There may be none.
struct Fp8Slices {
  /// Contiguous and not empty; all fp32 or all bf16.
  Tensors from;
  /// As long as those, of any dtype of one byte. Only `slices_to_fp8` uses them.
  Tensors to;
  /// For each slice, its index in the next two. Slices may share one.
  std::vector<std::int64_t> scale_of;
  /// Contiguous fp32 vectors of one length. Only `slices_to_fp8` uses the second.
  at::Tensor amaxes;
  at::Tensor inverse_scales;
};

/// Each token's experts, from the largest logit down. Both are contiguous, and [tokens, top k].
struct Routes {
  /// int32
  at::Tensor experts;
  /// In fp32 or wider.
  at::Tensor weights;
};

/// Group g is the `span` experts from `first + g * span` on.
struct ExpertRanges {
  std::int64_t count;
  std::int64_t first = 0;
  std::int64_t span = 1;
};

/// Choices of experts, sorted into rows by group and then by token. A choice gets no row if its
/// expert is in no group, or in that of an earlier choice of its token. All are contiguous int32.
struct SortedChoices {
  /// [tokens, top k]: each choice's row, or -1.
  at::Tensor rows;
  /// Each row's choice, as token * top k + place. What follows the last row is not written.
  at::Tensor choices;
  /// [groups]: the row that follows each group's last.
  at::Tensor ends;
};

struct ExpertGateOperands {
  /// [rows, 2 * width], contiguous.
  at::Tensor gate_and_up;
  /// Row r is multiplied by element `choices[r]` of `weights`. As in the two structs above.
  at::Tensor weights;
  at::Tensor choices;
  bool gelu = false;
};

struct Table {
  /// Along the last dimension. With a `branch` it fills `sum`, which is contiguous, with
  /// x + branch, and normalises that. Here and below, `amax` is that of the result, or of `dx`.
  at::Tensor (*norm)(const NormOperands& in, const at::Tensor& branch, const at::Tensor& sum,
                     const at::Tensor& amax);
  /// `d_stream`, if defined, is added to the input's gradient.
  InputGradient (*norm_backward)(const NormOperands& in, const at::Tensor& dy,
                                 const at::Tensor& d_stream, const Destination& d_gain,
                                 bool recomputes, const at::Tensor& amax);
  at::Tensor (*swiglu)(const at::Tensor& x, const at::Tensor& amax);
  InputGradient (*swiglu_backward)(const at::Tensor& x, const at::Tensor& dy, bool recomputes,
                                   const at::Tensor& amax);
  at::Tensor (*geglu)(const at::Tensor& x, const at::Tensor& amax);
  InputGradient (*geglu_backward)(const at::Tensor& x, const at::Tensor& dy, bool recomputes,
                                  const at::Tensor& amax);
  /// Up to three tensors of [batch, heads, length, size], of which a third is only copied. The last
  /// strides of `to` are 1. With `backward` it applies the rotation's transpose. The tables
  /// are [length, width] or [batch, length, width]. What a head has past that width is copied, and
  /// all of it if they are undefined. `amax` is that of all of `to`.
  void (*rotary)(at::TensorList from, const at::Tensor& cos, const at::Tensor& sin, bool backward,
                 at::TensorList to, const at::Tensor& amax);
  /// Query, key and value as from `empty_heads`, the first two normalised and then rotated.
  Tensors (*qk_norm)(const QkNormOperands& in);
  /// From the gradients of those three to that of the joined tensor.
  at::Tensor (*qk_norm_backward)(const QkNormOperands& in, at::TensorList gradients,
                                 const std::array<Destination, 2>& d_gains, const at::Tensor& amax);
  /// Writes each row's loss. If there are `scales`, the logits are replaced by their gradient times
  /// those. The logits' rows may lie apart, and all else is contiguous.
  void (*cross_entropy)(const at::Tensor& logits, const at::Tensor& targets,
                        std::int64_t ignore_index, const at::Tensor& scales,
                        const at::Tensor& losses, const LogitTransform& transform);
  /// The sum of the squares of one or more flat tensors, none empty, as an fp64 scalar. All
  /// are fp32, or all bf16.
  at::Tensor (*squared_norm)(at::TensorList gradients);
  /// These may overwrite the gradients.
  void (*adamw)(const UpdateOperands& operands, const AdamWSettings& settings);
  void (*sgd)(const UpdateOperands& operands, const SgdSettings& settings);
  /// Muon's first step: moves the average in `state[0]` towards the gradient, leaves in the
  /// gradient what is to be orthogonalised, and counts the step. It takes no weights, and only
  /// `momentum` and `nesterov` of the settings.
  void (*muon_momentum)(const UpdateOperands& operands, const SgdSettings& settings);

  // Take the rest, and the four above for bf16 slices, from the table for bf16, which checks them.

  /// Stores `from` in `to`, or adds it in fp32, and rounds stochastically. Both are contiguous and
  /// of one length; `from` is fp32 or bf16, and `to` bf16. Infinities, NaNs and values that bf16
  /// holds are kept, and nothing finite becomes infinite.
  void (*round_to_bf16)(const at::Tensor& from, const at::Tensor& to, bool adds,
                        const RandomBits& bits);
  /// Of a bf16 tensor of any shape and strides.
  void (*raise_amax)(const at::Tensor& x, const at::Tensor& amax);
  /// Scales a bf16 matrix, whose width is a multiple of 16, by 448 / amax, and rounds it to the
  /// nearest E4M3. What lies beyond `amax` saturates.
  Fp8Copies (*to_fp8)(const at::Tensor& x, const at::Tensor& amax, bool straight, bool transposed);
  /// From `Fp8Copies::straight` to `transposed`. The matrix is contiguous, of any dtype of one
  /// byte, and its width is a multiple of 16.
  at::Tensor (*transpose_fp8)(const at::Tensor& x);
  /// Raises `amaxes`, which the caller has zeroed.
  void (*raise_amaxes)(const Fp8Slices& slices);
  /// Casts as `to_fp8` does, and writes all of `inverse_scales`, also those that no slice has.
  void (*slices_to_fp8)(const Fp8Slices& slices);

  // Take these from `expert_table_for`. All operands are contiguous.

  /// From logits of [tokens, experts]. Of equal ones the first wins, and NaN is the largest. The
  /// weights are their softmax: over the chosen ones if it `normalizes`, and else over all.
  Routes (*route)(const at::Tensor& logits, std::int64_t top_k, bool normalizes);
  /// The logits' gradient from the weights', plus `d_logits` if that is defined.
  at::Tensor (*route_backward)(const at::Tensor& logits, const Routes& routes, bool normalizes,
                               const at::Tensor& d_weights, const at::Tensor& d_logits);
  SortedChoices (*sort_choices)(const at::Tensor& experts, const ExpertRanges& groups);
  /// Copies each token of `x` to its `rows`, in a matrix of `count` rows, all of which get one.
  at::Tensor (*dispatch)(const at::Tensor& x, const at::Tensor& rows, std::int64_t count);
  /// For each token, the sum of its `rows` of `x` in their order, and of `base` if that is defined.
  at::Tensor (*combine)(const at::Tensor& x, const at::Tensor& rows, const at::Tensor& base);
  /// activation(gate) * up * weight
  at::Tensor (*expert_gate)(const ExpertGateOperands& in);
  /// The gradient of `gate_and_up`. It leaves the forward's result in `dy`, and writes the elements
  /// of `d_weights` that have a row.
  at::Tensor (*expert_gate_backward)(const ExpertGateOperands& in, const at::Tensor& dy,
                                     const at::Tensor& d_weights);
  /// Writes or adds a gradient of [groups, ...], taking it as 0 for groups without rows, whatever
  /// it holds there. The place may also have the gradient's dtype.
  void (*store_expert_gradient)(const at::Tensor& gradient, const at::Tensor& ends,
                                const Destination& to);
};

const Table& libtorch_table();
/// For fp32 and bf16.
const Table& cpu_table();
/// For fp32, bf16 and fp16.
const Table& cuda_table();

/// The kernels for tensors of this device and dtype. A GPU's are checked at the first call.
Table table_for(const at::Tensor& like);
Table table_for(c10::Device device, c10::ScalarType dtype);
/// The same with the experts' kernels, which are compiled and checked only for those who call this.
Table expert_table_for(const at::Tensor& like);

/// Whether the device multiplies in FP8: the CPU does, and GPUs from sm_89 on.
bool has_fp8(c10::Device device);
/// A zero on the device of `like`.
at::Tensor new_amax(const at::Tensor& like);

/// Keys for `RandomBits`, the same on every machine. The order of the two keys matters.
std::uint64_t mix_keys(std::uint64_t first, std::uint64_t second);
std::uint64_t key_of(std::string_view name);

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
                                     const std::array<Destination, 2>& d_gains,
                                     const at::Tensor& amax);

}  // namespace tandem::detail::kernels
