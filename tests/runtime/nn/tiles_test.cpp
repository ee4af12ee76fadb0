// The tiled product itself, whether or not this processor would choose it.
#include "nn/tiles.h"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <torch/utils.h>

#include <random>

#include "support/twins.h"

namespace tandem::test {
namespace {

namespace tiles = detail::tiles;

/// Small whole numbers, whose sums are exact in any order, in the middle of NaNs.
struct Framed {
  Framed(std::int64_t rows, std::int64_t columns, bool transposed)
      : frame(transposed ? torch::full({columns + 3, rows + 3}, NAN).t()
                         : torch::full({rows + 3, columns + 3}, NAN)),
        inside(
            frame.slice(0, 1, -2).slice(1, 2, -1).copy_(torch::randint(-4, 5, {rows, columns}))) {}

  Tensor frame;
  Tensor inside;
};

void with_threads(int threads, const std::function<void()>& work) {
  const auto restore =
      c10::make_scope_exit([n = at::get_num_threads()] { at::set_num_threads(n); });
  at::set_num_threads(threads);
  work();
}

TEST(Tiles, AreExactForAnyShapeAndLayoutAndTouchNothingElse) {
  torch::manual_seed(world().rank());
  std::mt19937 random(world().rank());
  const auto side = [&] {
    constexpr std::int64_t kEdges[] = {17, 48, 64, 144, 512, 528, 1056};
    return kEdges[random() % std::size(kEdges)] - 1 + static_cast<std::int64_t>(random() % 3);
  };
  for (unsigned i = 0; i < 48; ++i) {
    const auto rows = side();
    const auto depth = side();
    const auto columns = side();
    const bool adds = (i & 4U) != 0;
    const Framed a(rows, depth, (i & 1U) != 0), b(depth, columns, (i & 2U) != 0);
    const Framed to(rows, columns, false);
    auto expected = a.inside.mm(b.inside);
    adds ? expected.add_(to.inside) : to.inside.fill_(NAN);
    ASSERT_TRUE(tiles::suit(to.inside, a.inside, b.inside));
    with_threads((i & 8U) != 0 ? 3 : 1,
                 [&] { tiles::multiply(to.inside, a.inside, b.inside, adds); });
    EXPECT_TRUE(to.inside.equal(expected)) << i << ": " << rows << " " << depth << " " << columns;
    EXPECT_EQ(to.frame.isfinite().sum().item<std::int64_t>(), rows * columns) << i;
  }
}

TEST(Tiles, WhatIsNotFiniteReachesOnlyItsOwnResults) {
  const auto to = torch::empty({20, 20});
  const auto ones = torch::ones({20, 20});
  // This leaves NaNs where the next product pads its depth.
  const auto deep = torch::full({32, 20}, NAN);
  tiles::multiply(to, deep.t(), deep, false);
  const auto a = ones.clone();
  a[3][19] = INFINITY;
  tiles::multiply(to, a.t(), ones, false);
  EXPECT_TRUE(to.equal(a.t().mm(ones)));
}

TEST(Tiles, ThreadsDoNotChangeTheRounding) {
  const auto a = torch::randn({1100, 601});
  const auto b = torch::randn({1100, 130});
  const auto to = torch::empty({2, 601, 130});
  with_threads(1, [&] { tiles::multiply(to[0], a.t(), b, false); });
  with_threads(3, [&] { tiles::multiply(to[1], a.t(), b, false); });
  EXPECT_TRUE(to[0].equal(to[1]));
  EXPECT_LE(relative_error(to[0], a.t().to(torch::kDouble).mm(b.to(torch::kDouble))), 2e-6);
}

TEST(Tiles, LeaveOtherOperandsToLibtorch) {
  const auto square = torch::ones({32, 32});
  EXPECT_TRUE(tiles::suit(square, square, square.t()));
  EXPECT_FALSE(tiles::suit(square.t(), square, square));
  for (const auto& odd :
       {square[0].expand({32, 32}), torch::ones({32, 32, 2}).select(2, 0),
        square.to(torch::kDouble), at::_neg_view(square), torch::ones({31, 31})}) {
    EXPECT_FALSE(tiles::suit(square, odd, square));
    EXPECT_FALSE(tiles::suit(square, square, odd));
  }
}

}  // namespace
}  // namespace tandem::test
