// The trials of the operations for FP8.
#include <ATen/ATen.h>

#include "kernels/fp8_copies.h"
#include "kernels/trials/makers.h"

namespace tandem::detail::kernels {
namespace {

/// Of the problem's size, or a little wider. In variant 3 its rows lie apart.
at::Tensor fp8_operand(Operands& make, const Problem& problem) {
  const auto width = padded_for_fp8(problem.width);
  return make.elements({problem.rows, width + (problem.variant == 3 ? 24 : 0)}).narrow(1, 0, width);
}

/// Variants 2 and 3 are of bf16. The last amax belongs to no slice, and others to several.
Fp8Slices fp8_slices(Operands& make, const Problem& problem) {
  Fp8Slices slices{.from = make.slices(problem, problem.variant < 2),
                   .amaxes = make.scalar(0).repeat({4}),
                   .inverse_scales = make.scalar(0).repeat({4})};
  for (const auto& from : slices.from) {
    slices.scale_of.push_back(std::ssize(slices.to) % 3);
    // With a byte more, which must stay as it is.
    slices.to.push_back(
        at::ones({problem.offset + from.numel() + 1}, from.options().dtype(at::kByte))
            .narrow(0, problem.offset, from.numel()));
  }
  return slices;
}

}  // namespace

// Variant 2 is dense but not contiguous, and in variant 3 the amax may be higher already.
Trial try_raise_amax(Operands& make, const Problem& problem) {
  const auto x = fp8_operand(make, problem);
  return [x = problem.variant == 2 ? x.t() : x,
          amax = make.scalar(problem.variant == 3 ? 3 : 0)](const Table& table) {
    table.raise_amax(x, amax);
    return Tensors{amax};
  };
}

// Some values saturate. Variant 1 wants only the straight copy, and 2 only the transposed one.
Trial try_to_fp8(Operands& make, const Problem& problem) {
  return [x = fp8_operand(make, problem), amax = make.scalar(2.75),
          variant = problem.variant](const Table& table) {
    const auto copies = table.to_fp8(x, amax, variant != 2, variant != 1);
    return Tensors{copies.straight, copies.transposed, copies.inverse_scale};
  };
}

Trial try_transpose_fp8(Operands& make, const Problem& problem) {
  const auto pairs = make.elements({problem.rows, padded_for_fp8(problem.width) / 2});
  return
      [x = pairs.view(at::kByte)](const Table& table) { return Tensors{table.transpose_fp8(x)}; };
}

Trial try_raise_amaxes(Operands& make, const Problem& problem) {
  return [slices = fp8_slices(make, problem)](const Table& table) {
    table.raise_amaxes(slices);
    return Tensors{slices.amaxes};
  };
}

Trial try_slices_to_fp8(Operands& make, const Problem& problem) {
  const auto slices = fp8_slices(make, problem);
  slices.amaxes.copy_(at::arange(1, 5, slices.amaxes.options()) * 1.25);
  return [slices](const Table& table) {
    table.slices_to_fp8(slices);
    Tensors results = {slices.inverse_scales};
    for (const auto& to : slices.to) results.push_back(to.as_strided({to.numel() + 1}, {1}));
    return results;
  };
}

}  // namespace tandem::detail::kernels
