#pragma once

#include <torch/utils.h>

#include "support/twins.h"
#include "tandem/collectives.h"

// Compares a fused layer with plain ones, in each dtype.
namespace tandem::test {

using Function = std::function<Tensor(const Tensors&)>;
using Shapes = std::vector<std::vector<std::int64_t>>;

inline Tensor on_device(const Tensor& tensor) { return tensor.to(device(world())); }

// The result, then each input's gradient. Bit i of `trained` says whether input i gets one.
inline Tensors evaluate(const Function& function, Tensors inputs, at::ScalarType dtype,
                        unsigned trained) {
  for (auto& input : inputs) {
    input = input.to(dtype, false, true).requires_grad_((trained & 1U) != 0);
    trained >>= 1U;
  }
  Tensors results = {function(inputs)};
  const auto flat = results[0].flatten();
  flat.backward((torch::arange(flat.numel(), flat.device()) % 7 - 3).type_as(flat));
  for (const auto& input : inputs) results.push_back(input.grad());
  return results;
}

class Fused : public testing::TestWithParam<at::ScalarType> {
 protected:
  void SetUp() override { torch::manual_seed(world().rank()); }

  /// For a result that half precision rounds so many times on its way.
  static double tolerance_of(int roundings) {
    if (GetParam() == torch::kFloat) return 2e-6;
    return roundings * (GetParam() == torch::kBFloat16 ? 0x1p-8 : 0x1p-11);
  }

  /// Against the plain one in fp64, with all inputs trained, and with each alone.
  static void expect_same(const Shapes& shapes, const Function& fused, const Function& reference,
                          int roundings = 4) {
    const auto dtype = GetParam();
    const double tolerance = tolerance_of(roundings);
    Tensors inputs;
    for (const auto& shape : shapes) inputs.push_back(on_device(torch::randn(shape) / 2).to(dtype));
    for (std::size_t alone = 0; alone <= inputs.size(); ++alone) {
      const unsigned trained = alone < inputs.size() ? 1U << alone : ~0U;
      const auto actual = evaluate(fused, inputs, dtype, trained);
      const auto expected = evaluate(reference, inputs, torch::kDouble, trained);
      for (std::size_t i = 0; i < actual.size(); ++i) {
        ASSERT_EQ(actual[i].defined(), expected[i].defined()) << i;
        if (!actual[i].defined()) continue;
        ASSERT_EQ(actual[i].sizes(), expected[i].sizes()) << i;
        EXPECT_LE(relative_error(actual[i], expected[i]), tolerance) << i << " with " << trained;
      }
    }
  }
};

}  // namespace tandem::test
