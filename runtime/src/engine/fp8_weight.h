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

/// Whether an engine holds it in FP8. The tensor then has its shape, dtype and place in autograd,
/// but any access to its values throws. `WeightGradient` works as for any other weight. False
/// inside `engine.edit`.
bool is_held_in_fp8(const at::Tensor& weight);

/// Whether both are held under one scale, and the rows of `second` follow those of `first`. Of one
/// mark's matrices, those that are frozen for good have a scale of their own.
bool are_joined_in_fp8(const at::Tensor& first, const at::Tensor& second);

struct Fp8Weight {
  /// [out, in] in Float8_e4m3fn, contiguous and aligned to 256 bytes. Only to be read.
  at::Tensor values;
  /// An fp32 scalar on the device: amax / 448. The weight is `values` times this.
  at::Tensor scale;
};

/// The joined matrix of held `weights`, of which each must be joined with the next. It views the
/// buffer that their unit is bound to now, so backward must ask again. It launches nothing. Throws
/// outside the unit's forward and backward.
Fp8Weight fp8_weight(at::TensorList weights);

}  // namespace tandem::detail
