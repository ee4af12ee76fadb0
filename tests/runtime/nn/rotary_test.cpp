// Rotary positions, and the norms of query and key.
#include "runtime/nn/fused.h"
#include "runtime/nn/plain.h"
#include "tandem/nn.h"

namespace tandem::test {
namespace {

TEST_P(Fused, RotaryAloneAndWhileSplittingHeads) {
  // Unlike real tables, their halves differ.
  const auto tables = on_device(torch::randn({2, 5, 22})).to(GetParam());
  const auto cos = [&](const Tensor& like) { return tables[0].type_as(like); };
  const auto sin = [&](const Tensor& like) { return tables[1].type_as(like); };
  expect_same(
      {{2, 22, 5, 3}},
      [&](auto& in) { return nn::rotary(in[0].transpose(1, 3), cos(in[0]), sin(in[0])); },
      [&](auto& in) { return plain::rotary(in[0].transpose(1, 3), cos(in[0]), sin(in[0])); });
  for (const int used : {1, 3}) {
    const auto join = [&](const Tensors& parts) {
      return torch::cat(Tensors(parts.begin(), parts.begin() + used), 1);
    };
    expect_same(
        {{2, 5, 7 * 22}},
        [&](auto& in) {
          const auto [query, key, value] = nn::rotary_heads(in[0], cos(in[0]), sin(in[0]), 2);
          return join({query, key, value});
        },
        [&](const Tensors& in) {
          auto parts = in[0].unflatten(2, {7, 22}).transpose(1, 2).split_with_sizes({3, 2, 2}, 1);
          for (const int i : {0, 1}) parts[i] = plain::rotary(parts[i], cos(in[0]), sin(in[0]));
          return join(parts);
        });
  }
}

// Four query heads, and two each of key and value.
Tensor plain_heads(const Tensor& joined, const Tensor& cos, const Tensor& sin,
                   const nn::HeadOptions& options) {
  auto parts = joined.split_with_sizes({4 * options.size, 2 * options.size, 2 * options.size}, 2);
  for (const int i : {0, 1, 2}) {
    auto& x = parts[i];
    if (const auto& gain = i == 0 ? options.query_gain : options.key_gain;
        i < 2 && gain.defined()) {
      x = plain::norm(x.unflatten(2, {-1, gain.size(0)}), gain + options.gain_offset, options.eps)
              .flatten(2);
    }
    x = x.unflatten(2, {-1, options.size});
    if (i == 2 || !cos.defined()) continue;
    const auto width = cos.size(-1);
    x = torch::cat({plain::rotary(x.slice(3, 0, width), cos.unsqueeze(-2), sin.unsqueeze(-2)),
                    x.slice(3, width)},
                   3);
  }
  return torch::cat(parts, 2).transpose(1, 2);
}

// A GPU's single kernel takes the heads of 32, and leaves the others to norm and rotary.
TEST_P(Fused, HeadsTakeNormsAndPartialRotaryAndTablesForEachToken) {
  struct Case {
    std::int64_t size;
    /// Of the tables, if there are any.
    std::vector<std::int64_t> table;
  };
  for (const auto& each : std::vector<Case>{
           {32, {3, 32}}, {32, {2, 3, 16}}, {32, {}}, {24, {3, 16}}, {11, {2, 3, 6}}, {11, {}}}) {
    const auto size = each.size;
    const auto cos = on_device(torch::randn(each.table)).to(GetParam());
    const auto sin = on_device(torch::randn(each.table)).to(GetParam());
    const auto like = [&](const Tensor& table, const Tensor& x) {
      return each.table.empty() ? Tensor() : table.type_as(x);
    };
    for (const auto& gains : std::vector<Shapes>{{}, {{size}, {size}}, {{4 * size}, {2 * size}}}) {
      SCOPED_TRACE(testing::PrintToString(std::tuple(size, each.table, gains)));
      Shapes shapes = {{2, 3, 8 * size}};
      shapes.insert(shapes.end(), gains.begin(), gains.end());
      const auto options = [&](const Tensors& in) {
        if (gains.empty()) return nn::HeadOptions{.size = size};
        return nn::HeadOptions{size, in[1], in[2], 0.1, each.table.size() == 3 ? 1.0 : 0.0};
      };
      expect_same(
          shapes,
          [&](const Tensors& in) {
            return torch::cat(
                nn::rotary_heads(in[0], like(cos, in[0]), like(sin, in[0]), 2, options(in)), 1);
          },
          [&](const Tensors& in) {
            return plain_heads(in[0], like(cos, in[0]), like(sin, in[0]), options(in));
          });
    }
  }
}

TEST(FusedLayers, TablesThatLearnTakeLibtorchsOperationsForAnyHeads) {
  if (world().device_kind() == DeviceKind::kCuda) GTEST_SKIP() << "it would be a fallback";
  torch::manual_seed(0);
  for (const std::int64_t heads : {1, 2}) {
    const Tensors inputs = {torch::randn({2, 3, 8 * 10}), torch::randn({2, 3, 6}),
                            torch::randn({2, 3, 6}), torch::randn({heads * heads * 10}),
                            torch::randn({heads * 10})};
    const auto options = [](const Tensors& in) {
      return nn::HeadOptions{10, in[3], in[4], 0.1, 1};
    };
    const auto actual = evaluate(
        [&](auto& in) {
          return torch::cat(nn::rotary_heads(in[0], in[1], in[2], 2, options(in)), 1);
        },
        inputs, torch::kFloat, ~0U);
    const auto expected =
        evaluate([&](auto& in) { return plain_heads(in[0], in[1], in[2], options(in)); }, inputs,
                 torch::kDouble, ~0U);
    for (std::size_t i = 0; i < actual.size(); ++i)
      EXPECT_LE(relative_error(actual[i], expected[i]), 2e-6) << i;
  }
}

TEST(FusedLayers, HeadsKeepTheirInputOnlyForNormsAndAnUnusedOnesGainGetsNoGradient) {
  const auto query_gain = on_device(torch::ones({8})).requires_grad_();
  const auto key_gain = on_device(torch::ones({8})).requires_grad_();
  for (const bool has_gains : {false, true}) {
    auto x = on_device(torch::randn({1, 2, 24})).requires_grad_() * 2;
    const auto storage = x.storage().getWeakStorageImpl();
    const auto heads =
        nn::rotary_heads(std::exchange(x, {}), {}, {}, 1,
                         has_gains ? nn::HeadOptions{8, query_gain, key_gain} : nn::HeadOptions{8});
    EXPECT_EQ(storage.expired(), !has_gains);
    heads[0].sum().backward();
  }
  EXPECT_TRUE(query_gain.grad().defined());
  EXPECT_FALSE(key_gain.grad().defined());
}

TEST(FusedLayers, MistakesWithHeadsAreNamed) {
  const auto x = torch::ones({2, 3, 32});
  const auto table = torch::ones({3, 8});
  const auto with = [&](const Tensor& cos, const nn::HeadOptions& options) {
    return [=] { nn::rotary_heads(x, cos, cos, 1, options); };
  };
  EXPECT_TRUE(refuses(with({}, {}), {"head size is unknown"}));
  EXPECT_TRUE(refuses(with(table, {.size = 4}), {"tables are [3, 8]", "at most the head size, 4"}));
  EXPECT_TRUE(refuses(with(table.expand({5, 3, 8}), {}), {"[2, 3, width]"}));
  EXPECT_TRUE(refuses([&] { nn::rotary_heads(x, table, {}, 1); }, {"a table is undefined"}));
  EXPECT_TRUE(refuses(with(table, {.query_gain = table[0]}), {"set both or none"}));
  EXPECT_TRUE(refuses(with(table, {.query_gain = table[0], .key_gain = x[0][0]}),
                      {"gains are [8] and [32]", "[16] and [8]"}));
}

}  // namespace
}  // namespace tandem::test
