// Units whose calls hold collectives.
#include <chrono>
#include <fstream>
#include <nlohmann/json.hpp>

#include "support/exchanges.h"
#include "support/shared_folder.h"
#include "support/twins.h"
#include "tandem/optim.h"
#include "tandem/trace.h"

namespace tandem::test {
namespace {

constexpr std::int64_t kAmpleBudget = 1 << 30;

/// Five layers. The third has its rows computed by other ranks, where the plain twin does not.
class CollectiveInACall : public testing::Test {
 protected:
  /// `first` prepares the third layer's input.
  Build exchanging(const std::function<Tensor(Net&, const Tensor&)>& first = {}) {
    return [this, first](Net& net) {
      net.fill(2);
      net.push(dense_layer([this, first, &net](LayerImpl& self, const Tensors& in) {
        const auto x = first ? first(net, in[0]) : in[0];
        const auto work = [&](const Tensor& rows) { return dense(self, rows); };
        if (!net.is_sharded()) return Tensors{work(x)};
        ++runs;
        return Tensors{compute_elsewhere(group, x, work)};
      }));
      net.fill(5);
    };
  }

  /// How often the third layer runs in a step of one micro-batch.
  int runs_in_step(Twins& twins, const test::Run& run = straight_through) {
    runs = 0;
    twins.accumulate(run);
    twins.step();
    return runs;
  }

  static void more_rows_on_the_last_rank(const Pass& pass) {
    pass.backward(score(pass.net.through(pass.net.input(pass.is_last_rank() ? 8 : 4))));
  }

  ProcessGroup group{world(), world().size()};
  int runs = 0;
};

TEST_F(CollectiveInACall, GivesThePlainGradientsInEveryGroupRecomputedOrNot) {
  for (const auto& each : all_groups()) {
    group = each;
    for (const bool recompute : {false, true}) {
      Twins twins(exchanging(), {.recompute = recompute});
      EXPECT_EQ(runs_in_step(twins, more_rows_on_the_last_rank), recompute ? 2 : 1);
    }
  }
}

TEST_F(CollectiveInACall, IsRecomputedOnAllRanksIfOneRanksInputOutgrowsTheBudget) {
  for (const auto& each : all_groups()) {
    group = each;
    Twins twins(exchanging(), {.engine = {.memory_budget = kAmpleBudget}});
    EXPECT_EQ(runs_in_step(twins), 2);
    EXPECT_EQ(runs_in_step(twins), 1);
    // A call that sends nothing is still each rank's own affair.
    EXPECT_EQ(runs_in_step(twins, more_rows_on_the_last_rank),
              group.size() > 1 || is_last_rank() ? 2 : 1);
    EXPECT_EQ(runs_in_step(twins), 1);
  }
}

TEST_F(CollectiveInACall, IsRecomputedOnNoRankIfOneOverwritesItsInput) {
  const auto overwrite = [](Net& /*net*/, const Tensor& x) {
    return is_last_rank() ? x.add_(0) : x;
  };
  Twins asked(exchanging(overwrite), {.recompute = true});
  EXPECT_EQ(runs_in_step(asked), 1);
  Twins budgeted(exchanging(overwrite), {.engine = {.memory_budget = kAmpleBudget}});
  EXPECT_EQ(runs_in_step(budgeted), 1);
}

TEST_F(CollectiveInACall, IsRecomputedOnNoRankIfOneHasAHiddenInput) {
  const auto peek = [](Net& net, const Tensor& x) {
    return is_last_rank() ? x + (0 * net.stash) : x;
  };
  Twins twins(exchanging(peek), {.engine = {.memory_budget = kAmpleBudget}});
  const auto run = [](const Pass& pass) {
    pass.net.stash = pass.net.through(pass.net.input(), {0});
    pass.backward(score(pass.net.through(pass.net.stash, {1, 2, 3, 4})));
  };
  EXPECT_EQ(runs_in_step(twins, run), 1);
}

struct Summing : torch::nn::Module {
  Tensor forward(const Tensor& x, const ProcessGroup& among, const int* /*pointer*/) {
    const auto ranks = torch::ones({});
    all_reduce(among, ranks);
    ++*runs;
    return x * gain * ranks;
  }

  Tensor gain = register_parameter("gain", torch::ones({3}));
  std::shared_ptr<int> runs = std::make_shared<int>();
};

TEST_F(CollectiveInACall, IsRecomputedOnNoRankIfOneCannotKeepItsArguments) {
  for (const bool has_pointer : {false, true}) {
    Engine engine(world(), {.memory_budget = kAmpleBudget});
    torch::nn::Module model;
    const auto unit = engine.shard(std::make_shared<Summing>());
    model.register_module("unit", unit);
    engine.attach(model);
    SGD optimizer(engine.parameters());
    const int* pointer = has_pointer && is_last_rank() ? &runs : nullptr;
    engine.backward(unit(torch::ones({3}, engine.device()), group, pointer).sum());
    EXPECT_NEAR(engine.step(optimizer).grad_norm(), std::sqrt(3) * group.size(), 1e-5);
    EXPECT_EQ(*unit->runs, has_pointer ? 1 : 2);
  }
}

TEST_F(CollectiveInACall, TakesPartInBackwardOnARankWhoseLossIgnoresItsResult) {
  const auto build = [this](Net& net) {
    net.push(dense_layer([this, &net](LayerImpl& self, const Tensors& in) {
      const auto work = [&](const Tensor& rows) { return dense(self, rows); };
      const auto x = work(in[0]);
      return Tensors{x.sin(), net.is_sharded() ? compute_elsewhere(group, x, work) : work(x)};
    }));
  };
  for (const bool recompute : {false, true}) {
    Twins twins(build, {.recompute = recompute});
    twins.train([](const Pass& pass) {
      const auto outputs = pass.net.call(0, {pass.net.input()});
      pass.backward(score(pass.is_last_rank() ? outputs[0] : outputs[0] + outputs[1]));
    });
  }
}

TEST_F(CollectiveInACall, ShowsInTheTraceWithTheWaitForIt) {
  if (world().size() == 1) GTEST_SKIP() << "one rank sends nothing";
  const SharedFolder folder;
  Twins twins(exchanging());
  Trace trace(world());
  runs_in_step(twins);
  trace.write(folder.path() / "trace.json");
  std::vector<std::string> collectives;
  std::map<std::string, int> waits;
  const auto file = nlohmann::json::parse(std::ifstream(folder.path() / "trace.json"));
  for (const auto& event : file["traceEvents"]) {
    if (event["ph"] != "X" || event["pid"] != world().rank()) continue;
    if (event["cat"] == "collective" && event["tid"] == 1) collectives.push_back(event["name"]);
    if (event["cat"] == "wait" && event["tid"] == 0) ++waits[event["name"]];
  }
  EXPECT_THAT(collectives,
              testing::ElementsAre("all_to_all", "all_to_all", "the backward of all_to_all",
                                   "the backward of all_to_all", "the sum of the weights",
                                   "the gradient norm"));
  EXPECT_EQ(waits["for all_to_all"], 2);
  EXPECT_EQ(waits["for the backward of all_to_all"], 2);
}

TEST_F(CollectiveInACall, CountsAsExposedCommunicationButInAnEvaluation) {
  if (world().size() == 1) GTEST_SKIP() << "one rank waits for nothing";
  constexpr int kPause = 500'000;  // microseconds
  std::function<void()> before_exchange;
  Twins twins(exchanging([&](Net& net, const Tensor& x) {
    if (net.is_sharded() && before_exchange) before_exchange();
    return x;
  }));
  runs_in_step(twins);
  before_exchange = [&] {
    world().barrier();
    twins.watch->pause(detail::Lane::kCommunication, kPause);
  };
  twins.accumulate();
  EXPECT_GT(twins.step().exposed_communication_seconds(), 0.5e-6 * kPause);

  twins.expect_same([](Net& net) { return net.through(net.input()); });
  before_exchange = {};
  const auto start = std::chrono::steady_clock::now();
  twins.accumulate();
  const double exposed = twins.step().exposed_communication_seconds();
  EXPECT_LT(exposed,
            std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
}

}  // namespace
}  // namespace tandem::test
