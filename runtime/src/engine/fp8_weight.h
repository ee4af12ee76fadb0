#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

// What the fast layers need of an engine to multiply in FP8.
namespace tandem::detail {

/// What `allow_fp8` has said of a weight.
struct Fp8Mark {
  explicit operator bool() const { return group != 0; }

  /// Tells that call from all others of this process; 0 if there was none.
  std::uint64_t group = 0;
  /// The weight's place in the call's list.
  int position = 0;
};
Fp8Mark fp8_mark(const at::Tensor& weight);

enum class Fp8Use : std::uint8_t {
  kNone,
  /// An ordinary bf16 weight whose products are to run in FP8, as with `nn::Affine::fp8`. These are
  /// the matrices that are frozen for good, and any that are joined with one.
  kCastAtUse,
  /// The engine holds it in FP8. The tensor has its shape, dtype and place in autograd, but any
  /// access to its values throws. `WeightGradient` works as for any other weight.
  kStored,
};

/// kNone for any tensor that no engine runs in FP8, and inside `engine.edit`. The matrices of one
/// `allow_fp8` call all have the same.
Fp8Use fp8_use(const at::Tensor& weight);

/// Whether both are kStored under one scale, and the rows of `second` follow those of `first`.
bool are_joined_in_fp8(const at::Tensor& first, const at::Tensor& second);

struct Fp8Weight {
  /// [out, in] in Float8_e4m3fn, contiguous and aligned to 256 bytes. Only to be read.
  at::Tensor values;
  /// An fp32 scalar on the device: amax / 448. The weight is `values` times this.
  at::Tensor scale;
};

/// The joined matrix of kStored `weights`, of which each must be joined with the next. It views the
/// buffer that their unit is bound to now, so backward must ask again. It launches nothing. Throws
/// outside the unit's forward and backward.
Fp8Weight fp8_weight(at::TensorList weights);

}  // namespace tandem::detail
