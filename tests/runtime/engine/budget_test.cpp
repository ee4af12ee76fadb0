#include <torch/utils.h>

#include <string>

#include "support/tensor_memory.h"
#include "support/twins.h"
#include "tandem/collectives.h"
#include "tandem/optim.h"

namespace tandem::test {
namespace {

using testing::ElementsAre;

constexpr std::int64_t kRows = 512;
constexpr std::int64_t kHidden[] = {100, 300, 100, 200, 100, 100};

struct Outcome {
  std::int64_t peak = 0;
  std::vector<std::string> recomputed;
  Tensors weights;
};

/// Three steps of two micro-batches. The last rank has the most rows, and later steps `growth`
/// times as many.
Outcome train(std::int64_t budget, const std::vector<int>& recomputed = {}, int growth = 1) {
  Outcome outcome;
  const auto run = [&] {
    Engine engine(world(), {.memory_budget = budget});
    torch::manual_seed(1);
    Net net(&engine, false, torch::kFloat);
    for (const auto hidden : kHidden) {
      const auto layer = make_layer([](LayerImpl& self, const Tensors& in) {
        return Tensors{
            in[0] + torch::dropout(in[0].mm(self["up"]).sin().tanh(), 0.1, true).mm(self["down"])};
      });
      layer->add("up", {kWidth, hidden});
      layer->add("down", {hidden, kWidth});
      net.push(layer, std::ranges::count(recomputed, net.size()) > 0);
    }
    engine.attach(net);
    AdamW optimizer(engine.parameters());
    for (int step = 0; step < 3; ++step) {
      const auto rows = (is_last_rank() ? kRows : kRows / 2) * (step > 0 ? growth : 1);
      for (int micro = 0; micro < 2; ++micro) engine.backward(score(net.through(net.input(rows))));
      engine.step(optimizer);
    }
    outcome.recomputed = engine.memory().recomputed;
    outcome.weights = engine.parameters();
  };
  const auto peak = torch::tensor({measure_tensors(run).peak});
  all_reduce(world(), peak, ReduceOp::kMax);
  outcome.peak = peak.item<std::int64_t>();
  return outcome;
}

class Budget : public testing::Test {
 protected:
  void SetUp() override {
    if (!device(world()).is_cpu()) GTEST_SKIP() << "it measures the CPU's allocator";
  }
};

TEST_F(Budget, RecomputesTheFewestUnitsThatFitAndChangesNoResult) {
  const auto plain = train(0);
  const auto without_largest = train(0, {1}).peak;
  const auto without_two = train(0, {1, 3}).peak;
  const std::pair<std::int64_t, std::vector<std::string>> cases[] = {
      {plain.peak * 102 / 100, {}},
      {plain.peak * 98 / 100, {"layer1"}},
      {without_largest * 102 / 100, {"layer1"}},
      {without_largest * 98 / 100, {"layer1", "layer3"}},
      {without_two * 102 / 100, {"layer1", "layer3"}}};
  for (const auto& [budget, recomputed] : cases) {
    const auto outcome = train(budget);
    EXPECT_EQ(outcome.recomputed, recomputed);
    EXPECT_LE(outcome.peak, budget);
    EXPECT_TRUE(identical(outcome.weights, plain.weights));
  }
}

TEST_F(Budget, ThatIsImpossibleIsRefusedWithTheLeastThatWouldDo) {
  std::string message;
  try {
    train(1000);
  } catch (const Error& error) {
    message = error.what();
  }
  const std::string words = "the least that would do is ";
  ASSERT_THAT(message, testing::HasSubstr(words));
  const auto least = std::stoll(message.substr(message.find(words) + words.size()));
  EXPECT_THAT(train(least).peak, testing::AllOf(testing::Le(least), testing::Gt(least * 98 / 100)));
  EXPECT_TRUE(refuses([&] { train(least - 1); }, {words + std::to_string(least)}));
}

TEST_F(Budget, CountsTheSharedBuffersOfAnotherEngine) {
  const auto refusal = [](bool shares) -> std::string {
    Twins twins(five_layers, {.engine = {.memory_budget = 1000}});
    const Twins other(five_layers, {.engine = {.share_buffers = shares}});
    try {
      twins.train(straight_through, 1);
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  };
  refusal(false);  // makes what libtorch keeps for later calls
  EXPECT_THAT(refusal(true), testing::AllOf(testing::HasSubstr("the least"), refusal(false)));
}

TEST_F(Budget, RecomputesCallsThatAreLargerThanThoseItMeasured) {
  EXPECT_EQ(train(1 << 30, {}, 2).peak, train(0, {0, 1, 2, 3, 4, 5}, 2).peak);
}

TEST_F(Budget, CountsAnOutputThatItsUnitSaves) {
  const auto peak_under = [](std::int64_t budget) {
    return measure_tensors([&] {
             Engine engine(world(), {.memory_budget = budget});
             Net net(&engine, false, torch::kFloat);
             while (net.size() < 12) {
               net.push(dense_layer([](LayerImpl& self, const Tensors& in) {
                 return Tensors{in[0].mm(self["weight"]).tanh()};
               }));
             }
             engine.attach(net);
             SGD optimizer(engine.parameters());
             for (int step = 0; step < 2; ++step) {
               auto x = net.input(4096);
               for (int i = 0; i < net.size(); ++i) x = x + net.call(i, {x})[0];
               engine.backward(std::exchange(x, {}).sum());
               engine.step(optimizer);
             }
           })
        .peak;
  };
  const auto budget = peak_under(0) * 3 / 4;
  EXPECT_THAT(peak_under(budget),
              testing::AllOf(testing::Le(budget), testing::Gt(budget * 85 / 100)));
}

TEST_F(Budget, RanksStayTogetherWhenOnlyOneRecomputesACallThatIgnoresAnInput) {
  Twins twins(five_layers, {.engine = {.memory_budget = 1 << 30}});
  twins.train([](const Pass& pass) {
    const auto x = pass.net.input(pass.step > 0 && pass.is_last_rank() ? 8 : 4);
    pass.backward(
        score(pass.net.call(4, {pass.net.through(x, {0, 1}), pass.net.through(x, {2, 3})})[0]));
  });
  EXPECT_TRUE(
      refuses([] { const Twins second(five_layers, {.engine = {.memory_budget = 1 << 30}}); },
              {"another Engine"}));
}

TEST_F(Budget, DoesWithoutAUnitThatCannotBeRecomputed) {
  const auto build = [](Net& net) {
    net.fill(2);
    net.push(dense_layer([&net](LayerImpl& self, const Tensors& in) {
      return Tensors{dense(self, in[0]) + net.stash};
    }));
    net.fill(5);
  };
  Twins twins(build, {.engine = {.memory_budget = 1 << 30}});
  twins.train([](const Pass& pass) {
    pass.net.stash = pass.net.through(pass.net.input(), {0});
    straight_through(pass);
  });
  EXPECT_THAT(twins.engine.memory().recomputed, ElementsAre());
}

}  // namespace
}  // namespace tandem::test
