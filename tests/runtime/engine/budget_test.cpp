#include <c10/core/CachingDeviceAllocator.h>
#include <c10/util/ScopeExit.h>
#include <torch/utils.h>

#include <string>

#include "device/memory_meter.h"
#include "kernels/table.h"
#include "support/tensor_memory.h"
#include "support/twins.h"
#include "tandem/collectives.h"
#include "tandem/nn.h"
#include "tandem/optim.h"

namespace tandem::test {
namespace {

using testing::ElementsAre;

constexpr std::int64_t kRows = 384;
constexpr std::int64_t kHidden[] = {100, 300, 100, 200, 100, 100};

// A GPU's allocator may leave a block of over 1 MiB unsplit, so that its size depends on what ran
// before. Smaller ones it only rounds to 512 bytes.
static_assert(2 * kRows * kHidden[1] * sizeof(float) <= 1 << 20);

std::int64_t most_of_all_ranks(std::int64_t bytes) {
  const auto most = torch::tensor({bytes});
  all_reduce(world(), most, ReduceOp::kMax);
  return most.item<std::int64_t>();
}

/// What a budget has to cover before a run begins. On a GPU it counts all that the allocator holds,
/// such as cuBLAS's workspace. The budgets and peaks here are on top of this.
std::int64_t held_already() {
  return most_of_all_ranks(detail::MemoryMeter(device(world())).live());
}

/// Of the rank that has most. `run` gets the value for `memory_budget`.
std::int64_t peak_under(std::int64_t budget, const std::function<void(std::int64_t)>& run) {
  const auto held = held_already();
  const auto action = [&] { run(budget > 0 ? held + budget : 0); };
  if (device(world()).is_cpu()) return most_of_all_ranks(measure_tensors(action).peak);
  // In whole blocks, like the budget. Only a meter keeps its peak when the engine's resets that.
  detail::MemoryMeter meter(device(world()));
  action();
  return most_of_all_ranks(meter.take_peak()) - held;
}

struct Outcome {
  std::int64_t peak = 0;
  std::vector<std::string> recomputed;
  Tensors weights;
};

/// Three steps of two micro-batches. The last rank has the most rows, and later steps `growth`
/// times as many.
Outcome train(std::int64_t budget, const std::vector<int>& recomputed = {}, int growth = 1) {
  Outcome outcome;
  Tensors slices;
  outcome.peak = peak_under(budget, [&](std::int64_t bytes) {
    Engine engine(world(), {.memory_budget = bytes});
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
    slices = engine.parameters();
  });
  for (const auto& slice : slices) outcome.weights.push_back(slice.cpu());
  return outcome;
}

class Budget : public testing::Test {
 protected:
  // Libraries and kernels take what they keep in their first calls.
  static void SetUpTestSuite() { train(0); }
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
  const auto held = held_already();
  std::string message;
  try {
    train(1000);
  } catch (const Error& error) {
    message = error.what();
  }
  const std::string words = "the least that would do is ";
  ASSERT_THAT(message, testing::HasSubstr(words));
  const auto least = std::stoll(message.substr(message.find(words) + words.size())) - held;
  EXPECT_THAT(train(least).peak, testing::AllOf(testing::Le(least + room_for_scalars()),
                                                testing::Gt(least * 98 / 100)));
  const auto again = words + std::to_string(held_already() + least);
  EXPECT_TRUE(refuses([&] { train(least - 1); }, {again}));
}

constexpr std::int64_t kWide = 96;
constexpr std::int64_t kWideRows = 256;

// Six layers whose state weighs as much as their activations, so that a budget must count both.
void train_wide_layers(EngineOptions options, std::int64_t budget) {
  options.memory_budget = budget;
  Engine engine(world(), options);
  Net net(&engine, false, options.compute_dtype);
  while (net.size() < 6) {
    const nn::Linear linear(kWide, kWide);
    const auto layer = make_layer([linear = linear.ptr()](LayerImpl&, const Tensors& in) {
      return Tensors{in[0] + linear->forward(in[0].sin()).sin().cos()};
    });
    layer->register_module("linear", linear);
    net.push(layer);
  }
  engine.attach(net);
  AdamW optimizer(engine.parameters());
  const auto like_weights = torch::dtype(options.compute_dtype).device(engine.device());
  for (int step = 0; step < 3; ++step) {
    for (int micro = 0; micro < 2; ++micro)
      engine.backward(net.through(torch::ones({kWideRows, kWide}, like_weights)).sum());
    engine.step(optimizer);
  }
}

TEST_F(Budget, HoldsWithFp8OffloadingAndABf16State) {
  for (const int choice : {0, 1, 2, 4, 7}) {
    SCOPED_TRACE(choice);
    const EngineOptions options{.compute_dtype = torch::kBFloat16,
                                .offload = (choice & 1) != 0 ? Offload::kOptimizer : Offload::kNone,
                                .state_dtype = (choice & 2) != 0 ? torch::kBFloat16 : torch::kFloat,
                                .fp8 = (choice & 4) != 0,
                                .fp8_min_width = 16};
    if (options.fp8 && !detail::kernels::has_fp8(device(world()))) continue;
    const auto run = [&](std::int64_t budget) { train_wide_layers(options, budget); };
    run(0);  // makes what libtorch keeps for later calls
    const auto unbounded = peak_under(0, run);
    const auto budget = unbounded * 85 / 100;
    // A layer's activations are less than a sixth of the peak.
    EXPECT_THAT(peak_under(budget, run),
                testing::AllOf(testing::Le(budget), testing::Gt(budget - (unbounded / 6))));
    // It measures a step that recomputes, and so errs high. With or without these options, that is
    // by less than the three tensors that a layer saves.
    const auto enough = unbounded + (3 * kWideRows * kWide * 2);
    EXPECT_NEAR(peak_under(enough, run), unbounded, room_for_scalars());
  }
}

TEST_F(Budget, CountsTheSharedBuffersOfAnotherEngine) {
  if (!device(world()).is_cpu()) GTEST_SKIP() << "only CPU ranks share buffers";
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
  const auto all_recomputed = train(0, {0, 1, 2, 3, 4, 5}, 2).peak;
  EXPECT_LE(std::abs(train(1 << 30, {}, 2).peak - all_recomputed), room_for_scalars());
}

TEST_F(Budget, CountsAnOutputThatItsUnitSaves) {
  const auto run = [](std::int64_t budget) {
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
  };
  const auto budget = peak_under(0, run) * 3 / 4;
  EXPECT_THAT(peak_under(budget, run),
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

/// The statistics of a GPU's allocator, without its memory.
struct Statistics final : c10::DeviceAllocator {
  c10::DataPtr allocate(std::size_t /*bytes*/) override { throw Error("it has no memory"); }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void recordStream(const c10::DataPtr& /*data*/, c10::Stream /*stream*/) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*device*/) override {
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex /*device*/) override { bytes().reset_accumulated(); }
  void resetPeakStats(c10::DeviceIndex /*device*/) override { bytes().reset_peak(); }

  c10::CachingAllocator::Stat& bytes() { return stats.allocated_bytes[0]; }
  void borrow(std::size_t count) {
    bytes().increase(count);
    bytes().decrease(count);
  }

  c10::CachingDeviceAllocator::DeviceStats stats;
};

TEST(MemoryMeter, KeepsItsPeakOnAGpuWhenAnotherResetsTheAllocators) {
  static Statistics allocator;
  allocator.stats = {};
  const c10::Device gpu(c10::kPrivateUse1, 0);
  c10::SetAllocator(gpu.type(), &allocator);
  const auto restore = c10::make_scope_exit([&] { c10::SetAllocator(gpu.type(), nullptr); });
  allocator.bytes().increase(1000);
  allocator.borrow(900);
  detail::MemoryMeter outer(gpu);
  allocator.borrow(500);
  detail::MemoryMeter inner(gpu);
  allocator.borrow(200);
  EXPECT_EQ(inner.take_peak(), 1200);
  allocator.borrow(100);
  EXPECT_EQ(outer.take_peak(), 1500);
  EXPECT_EQ(inner.take_peak(), 1100);
  EXPECT_EQ(outer.take_peak(), 1000);
}

}  // namespace
}  // namespace tandem::test
