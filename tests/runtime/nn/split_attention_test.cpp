#include "nn/split_attention.h"

#include <ATen/autocast_mode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/utils.h>

#include <cmath>
#include <random>

#include "support/context_sizes.h"
#include "support/errors.h"
#include "support/tensor_memory.h"
#include "support/twins.h"
#include "tandem/collectives.h"
#include "tandem/nn.h"

namespace tandem::test {
namespace {

struct SplitCase {
  std::int64_t batch = 1;
  std::int64_t query_heads = 12;
  std::int64_t key_heads = 12;
  std::int64_t length = 24;
  at::ScalarType dtype = at::kFloat;
  /// Bit i says whether query, key or value gets a gradient.
  unsigned trained = 7;
  nn::AttentionOptions options;
};

Tensor part_of_heads(const SequenceSplit& split, const Tensor& heads, double padding = 0) {
  return split.part_of(heads.transpose(1, 2), padding).transpose(1, 2);
}

// Against attention on whole rows in fp64. Each group has data of its own, and the padding of the
// inputs and of the result's gradient is NaN.
void expect_part_of_whole(const ProcessGroup& group, SplitCase given) {
  torch::manual_seed(group.member(0));
  const SequenceSplit split{group, given.length};
  const auto draw = [&](std::int64_t heads) {
    return torch::randn({given.batch, heads, given.length, 8}).to(device(world()), given.dtype);
  };
  Tensors wholes;
  Tensors parts;
  for (const unsigned i : {0U, 1U, 2U}) {
    const auto x = draw(i == 0 ? given.query_heads : given.key_heads);
    wholes.push_back(x.to(at::kDouble).requires_grad_());
    parts.push_back(part_of_heads(split, x, NAN).requires_grad_(((given.trained >> i) & 1U) != 0));
  }
  const auto gradient = draw(given.query_heads);
  const auto whole = nn::attention(wholes[0], wholes[1], wholes[2], given.options);
  whole.backward(gradient.to(at::kDouble));
  given.options.split = split;
  const auto part = nn::attention(parts[0], parts[1], parts[2], given.options);
  part.backward(part_of_heads(split, gradient, NAN));

  // As for attention on whole rows.
  const double tolerance = given.dtype == at::kFloat      ? 1e-5
                           : given.dtype == at::kBFloat16 ? 0x1p-6
                                                          : 0x1p-9;
  const auto expect_close = [&](const Tensor& actual, const Tensor& all, const char* what) {
    const auto expected = part_of_heads(split, all.detach());
    ASSERT_EQ(actual.sizes(), expected.sizes()) << what;
    const auto magnitude = torch::maximum(all.norm(), whole.norm()).item<double>();
    EXPECT_LE((actual - expected).norm().item<double>(), tolerance * magnitude) << what;
    EXPECT_FALSE(actual.slice(2, split.unpadded_length()).any().item<bool>()) << what;
  };
  expect_close(part, whole, "result");
  for (const std::size_t i : {0, 1, 2}) {
    if (parts[i].requires_grad())
      expect_close(parts[i].grad(), wholes[i].grad(), std::array{"query", "key", "value"}[i]);
  }
}

void expect_parts_of_whole(const SplitCase& given) {
  for (const int size : context_sizes()) {
    SCOPED_TRACE(testing::Message()
                 << size << " ranks, " << given.key_heads << " key heads, length " << given.length);
    expect_part_of_whole(ProcessGroup(world(), size), given);
  }
}

TEST(SplitAttention, AWindowReachesIntoOtherRanksParts) {
  expect_parts_of_whole({.batch = 2, .options = {.window = 9}});
}

TEST(SplitAttention, DocumentsSpanPartsAndEndInsideThem) {
  for (const bool causal : {true, false}) {
    expect_parts_of_whole({.batch = 2,
                           .length = 23,
                           .options = {.causal = causal, .documents = {3, 17, 1, 2, 12, 11}}});
  }
}

TEST(SplitAttention, WorksWithAnyNumberOfKeyHeads) {
  for (const int key_heads : {1, 2, 3, 4, 6, 12})
    expect_parts_of_whole({.batch = 2, .key_heads = key_heads});
}

TEST(SplitAttention, PaddingIsSeenByNoTokenEvenWithoutACausalMask) {
  for (const int length : {0, 1, 2, 5, 13})
    expect_parts_of_whole({.key_heads = 2, .length = length, .options = {.causal = false}});
}

TEST(SplitAttention, GroupsMayDifferInShapesAndOptionsAndLieApart) {
  if (world().size() % 2 != 0) GTEST_SKIP() << "it needs an even number of ranks";
  for (const int stride : {1, world().size() / 2}) {
    const ProcessGroup group(world(), 2, stride);
    const int first = group.member(0);
    expect_part_of_whole(
        group, {.batch = 1 + first, .length = 7 + (3 * first), .options = {.window = 2 * first}});
  }
}

TEST(SplitAttention, MatchesWholeRowsForAnyMixOfOptions) {
  std::mt19937 random(world().size());
  const auto pick = [&](const std::vector<std::int64_t>& values) {
    return values[random() % values.size()];
  };
  for (int i = 0; i < 18; ++i) {
    SplitCase given{.batch = pick({1, 3}),
                    .key_heads = pick({1, 2, 3, 4, 12}),
                    .length = pick({1, 3, 12, 17}),
                    .dtype = std::array{at::kFloat, at::kBFloat16, at::kHalf}[i % 3],
                    .trained = static_cast<unsigned>(pick({1, 2, 4, 5, 7, 7})),
                    .options = {.causal = i % 5 != 0}};
    auto& options = given.options;
    if (options.causal) options.window = pick({0, 1, 5});
    if (i % 4 == 0) options.scale = 0.2;
    for (auto left = i % 2 * given.batch * given.length; left > 0; left -= options.documents.back())
      options.documents.push_back(std::min(pick({1, 4, 9}), 1 + ((left - 1) % given.length)));
    SCOPED_TRACE(i);
    expect_parts_of_whole(given);
  }
}

TEST(SplitAttention, TheGradientsOfAKeyHeadsRepeatsAreSummedInFp32) {
  if (world().size() < 3) GTEST_SKIP() << "a sum of two is rounded only once anyway";
  const int ranks = world().size();
  const SequenceSplit split{ProcessGroup(world(), ranks), 2L * ranks};
  const auto options = at::device(device(world())).dtype(at::kBFloat16);
  const auto key = torch::zeros({1, 1, 2, 8}, options).requires_grad_();
  const auto rows =
      detail::to_whole_rows({torch::zeros({1, ranks, 2, 8}, options), key, key.detach()}, split);
  // In bf16, 256 + 1 is 256.
  rows.key.backward(torch::full_like(rows.key, world().rank() == 0 ? 256 : 1));
  EXPECT_TRUE(key.grad().equal(torch::full({1, 1, 2, 8}, 255.0 + ranks, options)));
}

TEST(SplitAttention, SavesWhatItsShareOfTheHeadsSavesOnWholeRows) {
  constexpr std::int64_t kLength = 96;
  for (const int size : context_sizes()) {
    const auto kept = [&](std::int64_t heads, std::int64_t length,
                          const nn::AttentionOptions& options) {
      const auto x = torch::ones({2, length, heads, 8}, device(world())).requires_grad_();
      Tensor loss;
      const auto run = [&] {
        loss = nn::attention((x * 1).transpose(1, 2), (x * 2).transpose(1, 2),
                             (x * 3).transpose(1, 2), options)
                   .sum();
      };
      run();  // for the route's check
      loss.reset();
      return measure_device_tensors(run).kept;
    };
    const SequenceSplit split{ProcessGroup(world(), size), kLength};
    const auto of_whole_rows = kept(12 / size, kLength, {});
    EXPECT_GT(of_whole_rows, 0);
    EXPECT_LE(kept(12, kLength / size, {.split = split}), of_whole_rows + room_for_scalars());
  }
}

TEST(SplitAttention, RunsUnderAutocastAndInInferenceMode) {
  torch::manual_seed(0);
  const auto x = torch::randn({2, 12, 7, 8}).to(device(world()));
  const SequenceSplit split{ProcessGroup(world(), world().size()), 7};
  const auto part = part_of_heads(split, x);
  const auto expect_same = [&](at::ScalarType dtype, double tolerance) {
    const auto actual = nn::attention(part, part, part, {.split = split});
    EXPECT_EQ(actual.scalar_type(), dtype);
    EXPECT_LE(relative_error(actual, part_of_heads(split, nn::attention(x, x, x))), tolerance);
  };
  {
    const c10::InferenceMode inference;
    expect_same(at::kFloat, 1e-5);
  }
  const auto type = x.device().type();
  const auto restore =
      c10::make_scope_exit([&] { at::autocast::set_autocast_enabled(type, false); });
  at::autocast::set_autocast_enabled(type, true);
  expect_same(at::autocast::get_autocast_dtype(type), 0x1p-6);
}

TEST(SplitAttention, RefusesSizesThatDoNotFit) {
  const int ranks = world().size();
  const SequenceSplit split{ProcessGroup(world(), ranks), 3L * ranks};
  const auto attend = [&](std::int64_t heads, std::int64_t length,
                          std::vector<std::int64_t> documents = {}) {
    const auto x = torch::zeros({1, heads, length, 8}, device(world()));
    nn::attention(x, x, x, {.documents = std::move(documents), .split = split});
  };
  EXPECT_TRUE(refuses([&] { attend(12, 4); }, {"[1, 12, 4, 8]", "parts of 3", "part_of"}));
  EXPECT_TRUE(
      refuses([&] { split.part_of(torch::zeros({2, 50})); }, {"[2, 50]", "must be [batch, "}));
  if (ranks == 1) return;
  EXPECT_TRUE(refuses([&] { attend(12, 3, {1, 2}); }, {"documents have 3 tokens"}));
  EXPECT_TRUE(refuses([&] { attend(ranks == 4 ? 6 : 7, 3); },
                      {"query heads cannot be shared out", ranks == 4 ? "over 1 or 2" : "over 1"}));
}

TEST(SplitAttention, AllRanksRefuseMembersThatDiffer) {
  if (world().size() == 1) GTEST_SKIP() << "it needs several ranks";
  const ProcessGroup group(world(), world().size());
  const auto length = 4L * group.size();
  const auto x = torch::zeros({1, 12, 4, 8}, device(world()));
  const auto attend = [&](const Tensor& query, const nn::AttentionOptions& options) {
    return [=] { nn::attention(query, x, x, options); };
  };
  const SequenceSplit split{group, length};
  const int odd = is_last_rank() ? 1 : 0;
  EXPECT_TRUE(refuses(attend(x, {.split = SequenceSplit{group, length - odd}}),
                      {"differ", detail::concat("rows of ", length - 1)}));
  EXPECT_TRUE(refuses(attend(x, {.window = odd, .split = split}), {"window 0", "window 1"}));
  EXPECT_TRUE(refuses(attend(x, {.documents = {1 + odd, length - 1 - odd}, .split = split}),
                      {"differ", "2 documents"}));
  EXPECT_TRUE(refuses(attend(x.clone().requires_grad_(is_last_rank()), {.split = split}),
                      {"with a gradient", "without a gradient"}));
}

}  // namespace
}  // namespace tandem::test
