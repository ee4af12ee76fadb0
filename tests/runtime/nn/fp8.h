#pragma once

#include <torch/utils.h>

#include "kernels/table.h"
#include "support/twins.h"
#include "tandem/collectives.h"

// What the tests of layers in FP8 share.
namespace tandem::test {

class Fp8Test : public testing::Test {
 protected:
  void SetUp() override {
    if (!detail::kernels::has_fp8(device(world()))) GTEST_SKIP() << "this GPU has no FP8";
    torch::manual_seed(world().rank());
  }
};

inline Tensor random_bf16(at::IntArrayRef shape) {
  return (torch::randn(shape) / 2).to(device(world()), torch::kBFloat16);
}

/// The values that `x` stands for after a cast, in fp64, from the definition of E4M3: three bits of
/// fraction, exponents from -6, and 448 for the largest.
inline Tensor rounded_to_fp8(const Tensor& x) {
  const float scale = 448 / x.abs().max().item<float>();
  const auto scaled = (x.to(torch::kFloat) * scale).to(torch::kDouble);
  const auto spacing = (scaled.abs().log2().floor().clamp_min(-6) - 3).exp2();
  return (scaled / spacing).round() * spacing / scale;
}

}  // namespace tandem::test
