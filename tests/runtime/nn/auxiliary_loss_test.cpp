#include <torch/utils.h>

#include "runtime/nn/fused.h"
#include "runtime/nn/plain_experts.h"
#include "support/libtorch_calls.h"
#include "tandem/experts.h"

namespace tandem::test {
namespace {

// Three layers' logits for three rows, which are longer than two tiles and divide by no group.
class AuxiliaryLoss : public testing::Test {
 protected:
  static constexpr std::int64_t kRows = 3, kLength = 139, kCount = 11, kTop = 3;

  void SetUp() override {
    torch::manual_seed(5);
    // Each token leans to other experts than the next, so that any mixing of sequences shows.
    const auto leaning = torch::randn({kRows, kLength, kCount}).cumsum(1) / 4;
    for (int i = 0; i < 3; ++i)
      layers.push_back(on_device(torch::randn_like(leaning) + leaning).requires_grad_());
    scales = on_device(torch::rand({kRows, kLength}));
    const auto lengths = torch::tensor({kLength, std::int64_t{70}, std::int64_t{0}});
    mask = on_device(torch::arange(kLength) < lengths.unsqueeze(1));
  }

  /// The sum, the load and each layer's gradient, from one sequence at a time.
  Tensors one_at_a_time(std::vector<std::int64_t> documents, const Tensor& real) const {
    if (documents.empty()) documents.assign(kRows, kLength);
    const auto options = scales.options().dtype(torch::kDouble);
    auto sum = torch::zeros({}, options);
    const auto load = torch::zeros({3, kCount}, options);
    for (std::int64_t first = 0; const auto count : documents) {
      const auto own = [&](const Tensor& all) {
        const auto tokens = all.flatten(0, 1).narrow(0, first, count).to(torch::kDouble);
        return real.defined() ? tokens.index({real.flatten().narrow(0, first, count)}) : tokens;
      };
      Tensors logits;
      for (const auto& layer : layers) logits.push_back(own(layer));
      if (logits[0].numel() > 0)
        sum = sum + plain::auxiliary_loss(logits, kTop) * own(scales).sum();
      load.add_(plain::chosen(torch::stack(logits), kTop).sum(1));
      first += count;
    }
    return with_gradients(sum, load);
  }

  Tensors with_gradients(const Tensor& sum, const Tensor& load) const {
    sum.backward();
    Tensors all = {sum.detach(), load};
    for (const auto& layer : layers) all.push_back(std::exchange(layer.mutable_grad(), {}));
    return all;
  }

  static void expect_close(const Tensors& actual, const Tensors& expected) {
    EXPECT_TRUE(actual[1].equal(expected[1].to(torch::kLong))) << "the load";
    for (std::size_t i = 0; i < actual.size(); ++i)
      EXPECT_LE(relative_error(actual[i], expected[i]), 2e-6) << i;
  }

  const std::vector<std::vector<std::int64_t>> packings = {{}, {1, 130, 8, 40, 31, 68, 139}};
  Tensors layers;
  Tensor scales;
  Tensor mask;
};

TEST_F(AuxiliaryLoss, IsThatOfEachSequenceAloneWithoutItsPadding) {
  for (const auto& documents : packings) {
    for (const auto& real : {Tensor(), mask}) {
      nn::AuxiliaryLoss loss(kTop, {real, documents});
      for (const auto& layer : layers) loss.add(layer);
      const auto actual = with_gradients(loss.sum(scales), loss.load());
      expect_close(actual, one_at_a_time(documents, real));
    }
  }
}

TEST_F(AuxiliaryLoss, TheSharesOfSplitSequencesAddUpToThatOfWholeOnes) {
  for (int size = 1; size <= world().size(); ++size) {
    if (world().size() % size != 0) continue;
    const SequenceSplit split{ProcessGroup(world(), size), kLength};
    for (const auto& documents : packings) {
      for (const auto& real : {Tensor(), mask}) {
        nn::AuxiliaryLoss loss(
            kTop, {real.defined() ? split.part_of(real, true) : real, documents, split});
        for (const auto& layer : layers) loss.add(split.part_of(layer, 1));
        const auto shares = with_gradients(loss.sum(split.part_of(scales, 1)), loss.load());
        for (const auto& each : shares) all_reduce(split.group, each);
        expect_close(shares, one_at_a_time(documents, real));
      }
    }
  }
}

TEST_F(AuxiliaryLoss, ARankPastTheEndOfShortRowsAddsNothing) {
  const SequenceSplit split{ProcessGroup(world(), world().size()), 1};
  nn::AuxiliaryLoss loss(kTop, {.split = split});
  loss.add(on_device(torch::zeros({2, 1, kCount})));
  // Even probabilities give top k, for each of the two tokens.
  EXPECT_NEAR(loss.sum().item<double>(), world().rank() == 0 ? 2 * kTop : 0, 1e-5);
  EXPECT_EQ(loss.load().sum().item<int>(), world().rank() == 0 ? 2 * kTop : 0);
}

TEST_F(AuxiliaryLoss, HalfPrecisionLogitsAreSummedInFp32) {
  nn::AuxiliaryLoss narrow(kTop), wide(kTop);
  narrow.add(layers[0].to(torch::kBFloat16));
  wide.add(layers[0].to(torch::kBFloat16).to(torch::kFloat));
  EXPECT_LE(relative_error(narrow.sum(mask), wide.sum(mask)), 2e-6);
  EXPECT_TRUE(narrow.load().equal(wide.load()));
}

TEST_F(AuxiliaryLoss, TakesNoMoreOperationsForManySequencesAndNoneThatWaits) {
  const auto calls = [&](const std::vector<std::int64_t>& documents) {
    return libtorch_calls([&] {
      nn::AuxiliaryLoss loss(kTop, {mask, documents});
      loss.add(layers[0]);
      with_gradients(loss.sum(scales), loss.load());
    });
  };
  calls({});  // checks the kernels
  const auto few = calls({});
  EXPECT_EQ(calls(std::vector<std::int64_t>(kRows * kLength, 1)), few);
  for (const auto* waits : {"aten::item", "aten::nonzero", "aten::index", "aten::bincount"})
    EXPECT_FALSE(few.contains(waits)) << waits;
}

TEST_F(AuxiliaryLoss, RefusesWhatDoesNotFit) {
  const auto adding = [&](const nn::Sequences& sequences, const Tensor& logits) {
    return [sequences, logits] { nn::AuxiliaryLoss(kTop, sequences).add(logits); };
  };
  EXPECT_TRUE(refuses(adding({}, layers[0][0]), {"[139, 11]", "[rows, length, experts]"}));
  EXPECT_TRUE(refuses(adding({}, layers[0].slice(2, 9)), {"top_k is 3 with 2 experts"}));
  EXPECT_TRUE(refuses(adding({mask[0]}, layers[0]), {"`mask` is [139]", "[3, 139]"}));
  EXPECT_TRUE(refuses(adding({{}, {140, 138, 139}}, layers[0]), {"[AuxiliaryLoss]", "document"}));
  const SequenceSplit split{ProcessGroup(world(), 1), 200};
  EXPECT_TRUE(refuses(adding({.split = split}, layers[0]), {"length must be 200"}));
  nn::AuxiliaryLoss loss(kTop);
  EXPECT_TRUE(refuses([&] { loss.sum(); }, {"call add"}));
  EXPECT_TRUE(refuses([&] { loss.load(); }, {"call add"}));
  loss.add(layers[0]);
  EXPECT_TRUE(refuses([&] { loss.add(layers[1].slice(0, 1)); }, {"for each micro-batch"}));
  EXPECT_TRUE(refuses([&] { loss.sum(scales[0]); }, {"`scales` is [139]"}));
}

}  // namespace
}  // namespace tandem::test
