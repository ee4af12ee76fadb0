// The operations for FP8 against plain models, with the kernels of whichever device there is.
#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <functional>

#include "kernels/table.h"
#include "support/job.h"
#include "tandem/collectives.h"

namespace tandem::test {
namespace {

namespace kernels = detail::kernels;

class KernelsFp8 : public testing::Test {
 protected:
  void SetUp() override {
    if (!kernels::has_fp8(device(world()))) GTEST_SKIP() << "this GPU has no FP8";
    table = kernels::table_for(device(world()), at::kBFloat16);
    at::manual_seed(world().rank());
  }

  static at::Tensor placed(const at::Tensor& x, at::ScalarType dtype = at::kBFloat16) {
    return x.to(device(world()), dtype);
  }
  static at::Tensor bytes(const at::Tensor& x) { return x.view(at::kByte).cpu(); }
  static at::Tensor values(const kernels::Fp8Copies& copies) {
    return copies.straight.cpu().to(at::kDouble) * copies.inverse_scale.item<double>();
  }
  at::Tensor amax_of(const at::Tensor& x) const {
    auto amax = kernels::new_amax(x);
    table.raise_amax(x, amax);
    return amax;
  }
  kernels::Fp8Copies cast(const at::Tensor& x) const {
    return table.to_fp8(x, amax_of(x), true, true);
  }

  kernels::Table table{};
};

TEST_F(KernelsFp8, EveryBf16GoesToTheNearestValueAndTiesToTheEvenOne) {
  // With this amax the scale is 1.
  const auto amax = placed(at::full({}, 448), at::kFloat);
  const auto x = at::arange(0x7f80).to(at::kShort).view(at::kBFloat16).view({-1, 16});
  const auto codes = at::arange(127).to(at::kByte);
  const auto grid = codes.view(at::kFloat8_e4m3fn).to(at::kDouble);
  const auto distances = (x.to(at::kDouble).clamp_max(448).unsqueeze(2) - grid).abs();
  const auto nearest = (distances + ((codes % 2) * 1e-9)).argmin(2).to(at::kByte);
  EXPECT_TRUE(bytes(table.to_fp8(placed(x), amax, true, false).straight).equal(nearest));
  EXPECT_TRUE(bytes(table.to_fp8(placed(-x), amax, true, false).straight).equal(nearest + 128));
}

TEST_F(KernelsFp8, AnyNumberOfRowsIsTransposedAndPaddedWithZeros) {
  for (const std::int64_t rows : {0, 1, 16, 17, 127, 130}) {
    const auto all = placed(at::randn({rows, 168}));
    for (const auto& x :
         {all.narrow(1, 8, 144), all.narrow(1, 3, 16), all.t().contiguous().t().narrow(1, 0, 32)}) {
      const auto copies = cast(x);
      const auto padded =
          at::constant_pad_nd(bytes(copies.straight).t(), {0, (16 - (rows % 16)) % 16});
      EXPECT_TRUE(bytes(copies.straight).equal(bytes(cast(x.contiguous()).straight))) << rows;
      EXPECT_TRUE(bytes(copies.transposed).equal(padded)) << rows;
      EXPECT_TRUE(bytes(table.transpose_fp8(copies.straight)).equal(padded)) << rows;
      EXPECT_TRUE(copies.straight.is_contiguous() && copies.transposed.is_contiguous());
      EXPECT_GT(copies.inverse_scale.item<float>(), 0);
    }
  }
}

TEST_F(KernelsFp8, FiniteTensorsOfAnySizeComeBackWithinTheRounding) {
  for (const double largest : {0.0, 0x1p-133, 0x1p-126, 1e-36, 1e-13, 3.0, 0x1.fep127}) {
    const auto x = placed(at::linspace(-1, 1, 64, at::kDouble).view({4, 16}) * largest);
    const auto exact = x.cpu().to(at::kDouble);
    const auto copies = cast(x);
    EXPECT_TRUE(std::isnormal(copies.inverse_scale.item<float>())) << largest;
    // Half of E4M3's spacing is 1/16 of a value, and 2^-10 of the scaled range below its normals.
    const double least = largest == 0 ? 0 : 0x1p-10 * copies.inverse_scale.item<double>();
    EXPECT_TRUE(values(copies).allclose(exact, 1.0 / 16, least)) << largest;
    EXPECT_EQ(values(copies)[0][0].item<double>() < 0, largest > 0) << largest;
  }
}

TEST_F(KernelsFp8, OneValueThatIsNotFiniteSpoilsTheScale) {
  for (const float stray : {INFINITY, -INFINITY, NAN, -NAN}) {
    for (const std::int64_t place : {0, 16'385, 19'199}) {
      const auto x = at::randn({150, 128}).to(at::kBFloat16);
      x.view(-1).view(at::kShort)[place] =
          static_cast<std::int16_t>(std::bit_cast<std::int32_t>(stray) >> 16);
      const auto amax = amax_of(placed(x));
      EXPECT_EQ(std::isnan(amax.item<float>()), std::isnan(stray));
      EXPECT_GE(amax.view(at::kInt).item<int>(), 0x7f800000);
      table.raise_amax(placed(at::ones({8})), amax);
      EXPECT_TRUE(
          std::isnan(table.to_fp8(placed(x), amax, true, false).inverse_scale.item<float>()));
    }
  }
}

TEST_F(KernelsFp8, AProducersAmaxIsThatOfItsResultAndLeavesThatAlone) {
  for (const float stray : {1.F, NAN}) {
    // The largest value lies in the last row, and there are more rows than blocks.
    const auto on_cpu = at::randn({1, 600, 6 * 16});
    on_cpu[0][599][95] = 30 * stray;
    const auto x = placed(on_cpu), gain = placed(at::randn({96})),
               tables = placed(at::randn({600, 16}));
    const auto dy = [&](std::int64_t width) { return x.narrow(2, 96 - width, width).clone(); };
    const auto heads = kernels::split_heads(x, 16, 1);
    const kernels::QkNormOperands qk{x,   16, 1,      {gain.slice(0, 0, 16), gain.slice(0, 16, 32)},
                                     0.1, 0,  tables, tables};
    const std::function<at::Tensor(const at::Tensor&)> producers[] = {
        [&](const auto& amax) { return table.norm({x, gain, 0.1}, {}, {}, amax); },
        [&](const auto& amax) {
          return table.norm_backward({x, gain, 0.1}, dy(96), x, {}, true, amax).dx;
        },
        [&](const auto& amax) { return table.swiglu(x, amax); },
        [&](const auto& amax) { return table.geglu_backward(x, dy(48), true, amax).dx; },
        [&](const auto& amax) { return table.qk_norm_backward(qk, heads, {}, amax); },
        [&](const auto& amax) {
          auto all = at::empty_like(x);
          table.rotary(heads, tables, tables, true, kernels::split_heads(all, 16, 1), amax);
          return all;
        }};
    for (const auto& produce : producers) {
      const auto amax = kernels::new_amax(x);
      const auto result = produce(amax);
      EXPECT_TRUE(amax.allclose(result.abs().max().to(at::kFloat), 0, 0, true))
          << &produce - producers;
      EXPECT_GT(amax.view(at::kInt).item<int>(), 0) << &produce - producers;
      EXPECT_TRUE(result.allclose(produce({}), 0, 0, true)) << &produce - producers;
    }
  }
}

TEST_F(KernelsFp8, SlicesAreCastAsTheirMatrixInBf16WouldBe) {
  const auto weights =
      placed(at::randn({2, 80, 256}) * at::tensor({1.F, 0.01F}).view({2, 1, 1}), at::kFloat);
  for (const auto dtype : {at::kFloat, at::kBFloat16}) {
    const auto result = at::empty(weights.sizes(), weights.options().dtype(at::kFloat8_e4m3fn));
    kernels::Fp8Slices slices{.amaxes = at::zeros({3}, weights.options()),
                              .inverse_scales = at::zeros({3}, weights.options())};
    for (const std::int64_t i : {0, 1}) {
      const std::vector<std::int64_t> cuts = {16'448, 16'451, 19'000};
      for (const auto& part : weights[i].to(dtype).view(-1).tensor_split(cuts)) {
        slices.from.push_back(part);
        slices.scale_of.push_back(2 * i);
      }
      for (const auto& part : result[i].view(-1).tensor_split(cuts)) slices.to.push_back(part);
    }
    table.raise_amaxes(slices);
    table.slices_to_fp8(slices);
    const kernels::Fp8Slices none{.amaxes = slices.amaxes,
                                  .inverse_scales = at::zeros_like(slices.amaxes)};
    table.raise_amaxes(none);
    table.slices_to_fp8(none);
    EXPECT_TRUE(none.inverse_scales.equal(slices.inverse_scales));
    for (const std::int64_t i : {0, 1}) {
      const auto expected = cast(weights[i].to(at::kBFloat16));
      EXPECT_TRUE(bytes(result[i]).equal(bytes(expected.straight)));
      EXPECT_TRUE(slices.inverse_scales[2 * i].equal(expected.inverse_scale));
    }
  }
}

}  // namespace
}  // namespace tandem::test
