#pragma once

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/OpMathType.h>

#include <algorithm>

#include "kernels/trials.h"

// What makes the trial of each operation.
namespace tandem::detail::kernels {

/// Random tensors whose values `dtype` holds exactly, so that the reference can have the very same.
class Operands {
 public:
  Operands(at::TensorOptions options, at::ScalarType dtype, std::int64_t offset)
      : options_(options), dtype_(dtype), offset_(offset) {}

  at::Tensor elements(at::IntArrayRef sizes, double spread = 1) {
    return random(sizes, spread, dtype_, options_);
  }
  /// In fp32, or for the reference in fp64.
  at::Tensor wide(at::IntArrayRef sizes) {
    return random(sizes, 1, at::kFloat,
                  options_.dtype(at::toOpMathType(options_.dtype().toScalarType())));
  }
  /// One slice of the problem's size, among or after small ones. Variant 1 has more than fit into a
  /// launch's arguments.
  Tensors slices(const Problem& problem, bool are_wide = false) {
    const auto slice = [&](std::int64_t count) {
      return are_wide ? wide({count}) : elements({count});
    };
    Tensors all = {slice(3), slice(problem.rows * problem.width)};
    for (int i = 1; i <= (problem.variant == 1 ? 70 : 2); ++i) all.push_back(slice(2 * i));
    if (problem.variant == 0) std::swap(all[1], all.back());
    return all;
  }
  at::Tensor scalar(double value) const { return at::full({}, value, options_.dtype(at::kFloat)); }
  std::int64_t element_size() const { return static_cast<std::int64_t>(c10::elementSize(dtype_)); }
  at::Tensor below(std::int64_t limit, std::int64_t count) {
    return at::randint(limit, {count}, generator_, at::kLong).to(options_.device());
  }

 private:
  at::Tensor random(at::IntArrayRef sizes, double spread, at::ScalarType exact_in,
                    at::TensorOptions options) {
    constexpr std::int64_t kMostDrawn = 100'003;  // a prime, so that rows differ
    const auto count = c10::multiply_integers(sizes) + offset_;
    const auto drawn = at::randn({std::min(count, kMostDrawn)}, generator_, at::kFloat) * spread;
    const auto values = drawn.to(exact_in).to(options);
    return (count > kMostDrawn ? values.repeat({1 + (count / kMostDrawn)}) : values)
        .slice(0, offset_, count)
        .view(sizes);
  }

  at::TensorOptions options_;
  at::ScalarType dtype_;
  std::int64_t offset_;
  at::Generator generator_ = at::detail::createCPUGenerator(0);
};

inline bool is_odd(const Problem& problem) { return problem.variant % 2 == 1; }

Trial try_norm(Operands& make, const Problem& problem);
Trial try_norm_backward(Operands& make, const Problem& problem);
Trial try_swiglu(Operands& make, const Problem& problem);
Trial try_swiglu_backward(Operands& make, const Problem& problem);
Trial try_geglu(Operands& make, const Problem& problem);
Trial try_geglu_backward(Operands& make, const Problem& problem);
Trial try_rotary(Operands& make, const Problem& problem);
Trial try_qk_norm(Operands& make, const Problem& problem);
Trial try_qk_norm_backward(Operands& make, const Problem& problem);
Trial try_cross_entropy(Operands& make, const Problem& problem);

Trial try_squared_norm(Operands& make, const Problem& problem);
Trial try_adamw(Operands& make, const Problem& problem);
Trial try_sgd(Operands& make, const Problem& problem);
Trial try_muon_momentum(Operands& make, const Problem& problem);
Trial try_round_to_bf16(Operands& make, const Problem& problem);

Trial try_route(Operands& make, const Problem& problem);
Trial try_route_backward(Operands& make, const Problem& problem);
Trial try_sort_choices(Operands& make, const Problem& problem);
Trial try_dispatch(Operands& make, const Problem& problem);
Trial try_combine(Operands& make, const Problem& problem);
Trial try_expert_gate(Operands& make, const Problem& problem);
Trial try_expert_gate_backward(Operands& make, const Problem& problem);
Trial try_store_expert_gradient(Operands& make, const Problem& problem);

Trial try_raise_amax(Operands& make, const Problem& problem);
Trial try_to_fp8(Operands& make, const Problem& problem);
Trial try_transpose_fp8(Operands& make, const Problem& problem);
Trial try_raise_amaxes(Operands& make, const Problem& problem);
Trial try_slices_to_fp8(Operands& make, const Problem& problem);

}  // namespace tandem::detail::kernels
