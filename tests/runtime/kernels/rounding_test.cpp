// Stochastic rounding and the optimizers, with the kernels of whichever device there is.
#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <cmath>
#include <functional>

#include "kernels/table.h"
#include "support/job.h"
#include "tandem/collectives.h"

namespace tandem::test {
namespace {

namespace kernels = detail::kernels;
using kernels::Tensors;
using kernels::UpdateOperands;

class KernelsRounding : public testing::Test {
 protected:
  void SetUp() override {
    if (world().device_kind() == DeviceKind::kCuda && !world().has_fast_bf16())
      GTEST_SKIP() << "this GPU has no bf16";
    table = kernels::table_for(device(world()), at::kBFloat16);
    at::manual_seed(world().rank());
  }

  static at::TensorOptions on_device(at::ScalarType dtype = at::kFloat) {
    return at::dtype(dtype).device(device(world()));
  }
  at::Tensor rounded(const at::Tensor& x, const kernels::RandomBits& bits) const {
    const auto to = at::empty(x.sizes(), on_device(at::kBFloat16));
    table.round_to_bf16(x.to(to.device()), to, false, bits);
    return to.cpu();
  }

  /// Weights, gradients and three tensors of state, in rows.
  static at::Tensor random_state(std::int64_t count, at::ScalarType dtype) {
    const auto all = at::randn({5, count}, on_device());
    all.slice(0, 3).abs_();
    return all.to(dtype);
  }

  /// For the columns of `all` from `first` to `end`, in their third step.
  static UpdateOperands operands_of(const at::Tensor& all, int states, std::int64_t first,
                                    std::int64_t end) {
    const auto row = [&](int i) { return Tensors{all[i].slice(0, first, end)}; };
    UpdateOperands on{.weights = row(0),
                      .gradients = {row(1)[0].clone()},
                      .steps = {at::full({}, 2, on_device())},
                      .divisor = at::full({}, 1.7, on_device()),
                      .skip = at::zeros({}, on_device()),
                      .origins = {{kKey, kFirst + first}},
                      .step_key = kStepKey};
    for (int i = 0; i < states; ++i) on.state[i] = row(2 + i);
    return on;
  }

  struct Optimizer {
    int states;
    std::function<void(const UpdateOperands&)> update;
  };

  std::vector<Optimizer> optimizers() const {
    const auto adamw = [this](const auto& on) { table.adamw(on, {0.1, 0.9, 0.95, 1e-8, 0.1}); };
    return {{2, adamw},
            {3, adamw},
            {0, [this](const auto& on) { table.sgd(on, {0.1, 0, 0.1, false}); }},
            {1, [this](const auto& on) { table.sgd(on, {0.1, 0.9, 0.1, true}); }}};
  }

  static constexpr std::uint64_t kKey = 11, kStepKey = 5;
  static constexpr std::int64_t kFirst = (std::int64_t{1} << 33) + 3;
  kernels::Table table{};
};

// A value rounds up if its dropped bits and the random ones carry, so a search finds the latter.
// These are the first two numbers that SplitMix64 gives from the seed 0.
TEST_F(KernelsRounding, TheBitsAreThoseOfSplitMix64) {
  constexpr std::uint64_t kNumbers[] = {0xe220a8397b1dcdaf, 0x6e789e6aa1b965f4};
  for (const int index : {0, 1}) {
    for (const int tensor : {0, 1, 2, 3}) {
      const int bits = static_cast<int>((kNumbers[index] >> (16 * tensor)) & 0xffff);
      const auto with_dropped = [&](int dropped) {
        const auto x = at::full({1}, 0x3f800000 + dropped, at::kInt).view(at::kFloat);
        return rounded(x, {0, index, tensor}).item<float>();
      };
      EXPECT_EQ(with_dropped(0xffff - bits), 1);
      EXPECT_EQ(with_dropped(0x10000 - bits), 1 + 0x1p-7F);
    }
  }
}

TEST_F(KernelsRounding, ItIsUnbiasedAndItsDrawsAreIndependent) {
  constexpr std::int64_t kCount = 1 << 16;
  const double limit = 5 / std::sqrt(kCount);
  for (const double share : {0.01, 0.25, 0.9}) {
    for (const double unit : {1.0, -0x1p20, 0x1p-126}) {
      const auto x = at::full({kCount}, unit * (1 + (share * 0x1p-7)), at::kFloat);
      const auto ups = (rounded(x, {.key = 3}).to(at::kDouble) / unit - 1) * 0x1p7;
      EXPECT_TRUE(((ups == 0) | (ups == 1)).all().item<bool>());
      EXPECT_NEAR(ups.mean().item<double>(), share, limit * std::sqrt(share * (1 - share)));
    }
  }
  Tensors draws;
  for (const auto bits : std::initializer_list<kernels::RandomBits>{{0, 0, 0},
                                                                    {1, 0, 0},
                                                                    {0, 1, 0},
                                                                    {0, 8, 0},
                                                                    {0, std::int64_t{1} << 32, 0},
                                                                    {0, 0, 1},
                                                                    {0, 0, 3},
                                                                    {0, 0, 4},
                                                                    {0, 0, 8},
                                                                    {kernels::mix_keys(1, 2)},
                                                                    {kernels::mix_keys(2, 1)},
                                                                    {kernels::key_of("a")},
                                                                    {kernels::key_of("b")}}) {
    draws.push_back(rounded(at::full({kCount}, 1 + 0x1p-8), bits).to(at::kDouble));
  }
  EXPECT_LT(at::corrcoef(at::stack(draws)).fill_diagonal_(0).abs().max().item<double>(), limit);
}

TEST_F(KernelsRounding, ItKeepsWhatBf16HoldsAndMakesNothingInfinite) {
  const auto all = at::arange(-0x8000, 0x8000).to(at::kShort).view(at::kBFloat16);
  const auto kept = rounded(all.to(at::kFloat), {.key = 1});
  EXPECT_TRUE(((kept.view(at::kShort) == all.view(at::kShort)) | (kept.isnan() & all.isnan()))
                  .all()
                  .item<bool>());
  const auto with_bits = [&](unsigned bits) {
    return rounded(at::full({64}, static_cast<int>(bits), at::kInt).view(at::kFloat), {.key = 1});
  };
  for (const unsigned sign : {0U, 1U << 31}) {
    EXPECT_TRUE(with_bits(sign | 0x7f7fffff).isfinite().all().item<bool>());
    EXPECT_TRUE(with_bits(sign | 0x7f800001).isnan().all().item<bool>());
    EXPECT_TRUE(with_bits(sign | 0x7fffffff).isnan().all().item<bool>());
  }
}

// To the nearest, every one of these would be lost.
TEST_F(KernelsRounding, SmallTermsAddUp) {
  const auto sums = at::ones({4096}, on_device(at::kBFloat16));
  const auto term = at::full({4096}, 0x1p-10, on_device());
  for (std::uint64_t key = 0; key < 256; ++key) table.round_to_bf16(term, sums, true, {.key = key});
  // A sum's deviation is 2^-7 sqrt(256 * 7 / 64), and that of their mean 1/64 of it.
  EXPECT_NEAR(sums.to(at::kDouble).mean().item<double>(), 1.25, 5 * 0x1p-7 * std::sqrt(28) / 64);
}

TEST_F(KernelsRounding, AnUpdateInBf16IsThatInFp32Rounded) {
  constexpr std::int64_t kCount = 64 * 300;
  for (const auto& [states, update] : optimizers()) {
    const auto narrow = random_state(kCount, at::kBFloat16), wide = narrow.to(at::kFloat);
    const auto on = operands_of(narrow, states, 0, kCount);
    update(on);
    update(operands_of(wide, states, 0, kCount));
    for (int tensor = 0; tensor <= states; ++tensor) {
      const int row = tensor == 0 ? 0 : 1 + tensor;
      const auto expected = rounded(wide[row], {kernels::mix_keys(kStepKey, kKey), kFirst, tensor});
      EXPECT_TRUE(narrow[row].cpu().equal(expected)) << states << " " << tensor;
    }
    EXPECT_EQ(on.steps[0].item<float>(), states >= 2 ? 3 : 2);
  }
}

TEST_F(KernelsRounding, ASkippedUpdateChangesNothing) {
  for (const auto& [states, update] : optimizers()) {
    const auto all = random_state(100, at::kBFloat16), before = all.clone();
    const auto on = operands_of(all, states, 0, 100);
    on.gradients[0].fill_(NAN);
    on.skip.fill_(1);
    update(on);
    EXPECT_TRUE(all.equal(before));
    EXPECT_EQ(on.steps[0].item<float>(), 2);
  }
}

// The rows' length is odd, so most are not aligned.
TEST_F(KernelsRounding, AnUpdateDoesNotDependOnCutsOrAlignment) {
  constexpr std::int64_t kCount = 40'013;
  for (const auto dtype : {at::kFloat, at::kBFloat16}) {
    const std::int64_t odd = dtype == at::kBFloat16 ? 5 : 0;
    const std::vector<std::int64_t> cuts = {0,      64,    192 + odd, (64 * 301) + (2 * odd),
                                            40'000, kCount};
    for (const auto& [states, update] : optimizers()) {
      const auto cut = random_state(kCount, dtype);
      const auto whole = at::constant_pad_nd(cut, {0, 3});
      update(operands_of(whole, states, 0, kCount));
      for (std::size_t i = 0; i + 1 < cuts.size(); ++i)
        update(operands_of(cut, states, cuts[i], cuts[i + 1]));
      EXPECT_TRUE(cut.equal(whole.slice(1, 0, kCount))) << dtype << " " << states;
    }
  }
}

TEST_F(KernelsRounding, TheNormOfBf16IsSummedInFp32OrWider) {
  const auto values = at::randn({50'001}, on_device(at::kBFloat16));
  const auto exact = values.to(at::kDouble).square().sum().item<double>();
  EXPECT_NEAR(table.squared_norm(values.split(30'001)).item<double>(), exact, 1e-6 * exact);
}

}  // namespace
}  // namespace tandem::test
