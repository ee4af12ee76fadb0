#include "muon/newton_schulz.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <utility>

namespace tandem::detail {
namespace {

// to = beta * addend + alpha * left * right, summed in fp32 and rounded once. Most CPUs have no
// instructions for bf16, and multiply its values far faster as fp32.
void add_product(const at::Tensor& to, double beta, const at::Tensor& addend, double alpha,
                 const at::Tensor& left, const at::Tensor& right) {
  const auto dtype = to.is_cpu() ? at::kFloat : to.scalar_type();
  auto sum = to.to(dtype);
  at::baddbmm_out(sum, addend.to(dtype), left.to(dtype), right.to(dtype), beta, alpha);
  if (!sum.is_same(to)) to.copy_(sum);
}

}  // namespace

void newton_schulz(const at::Tensor& matrices, const NewtonSchulzSettings& settings) {
  constexpr double kA = 3.4445;
  constexpr double kB = -4.7750;
  constexpr double kC = 2.0315;
  const auto count = matrices.size(0);
  const auto side = std::min(matrices.size(1), matrices.size(2));
  const auto gram = at::empty({count, side, side}, matrices.options());
  const auto polynomial = at::empty_like(gram);
  // The iterations go back and forth between these, and must end in `matrices`.
  auto x = matrices;
  auto next = at::empty_like(matrices);
  if (settings.steps % 2 != 0) std::swap(x, next);

  const auto norms = at::linalg_vector_norm(matrices.view({count, -1}), 2, {1});
  at::div_out(x, matrices, norms.clamp_min(settings.eps).view({count, 1, 1}));
  // A tall matrix takes the transposes of the products, which saves transposing it.
  const bool is_tall = matrices.size(1) > side;
  for (int step = 0; step < settings.steps; ++step) {
    add_product(gram, 0, gram, 1, is_tall ? x.mT() : x, is_tall ? x : x.mT());
    add_product(polynomial, kB, gram, kC, gram, gram);
    add_product(next, kA, x, 1, is_tall ? x : polynomial, is_tall ? polynomial.mT() : x);
    std::swap(x, next);
  }
}

}  // namespace tandem::detail
