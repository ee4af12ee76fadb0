// The buffers and streams at work, and the memory that they take.
#include <torch/utils.h>

#include <future>

#include "device/host_memory.h"
#include "engine/engine_state.h"
#include "support/tensor_memory.h"
#include "support/twins.h"
#include "tandem/collectives.h"
#include "tandem/optim.h"

namespace tandem::test {
namespace {

using detail::Lane;
using detail::Operation;
using Kind = Operation::Kind;

TEST(Buffers, LayersTakeTurnsInTwoAndAreGathered2LMinus2Times) {
  if (world().size() == 1) GTEST_SKIP() << "one rank gathers nothing";
  for (const int layers : {5, 6}) {
    std::vector<const void*> addresses;
    const auto noting = [&](LayerImpl& self, const Tensors& in) {
      addresses.push_back(self["weight"].const_data_ptr());
      return Tensors{dense(self, in[0])};
    };
    Twins twins([&](Net& net) {
      while (net.size() < layers) net.push(dense_layer(noting));
    });
    twins.accumulate();
    twins.step();
    EXPECT_EQ(twins.watch->seen(Kind::kGather).size(), (2 * layers) - 2);
    for (int i = 0; i < layers; ++i) {
      EXPECT_EQ(
          addresses[i],
          twins.engine.state().passes().executor().weight_buffer(1 + (i % 2)).const_data_ptr());
    }
  }
}

TEST(Buffers, TheNextGatherRunsWhileAUnitComputes) {
  if (world().size() == 1) GTEST_SKIP() << "one rank gathers nothing";
  if (uses_doubles()) GTEST_SKIP() << "the doubles run nothing at the same time";
  // The communicator is held until a unit is running, and that unit until the gather is done.
  std::promise<void> computing;
  std::promise<void> gathered;
  std::atomic<bool> armed = false;
  std::atomic<int> meetings = 0;
  const auto meet = [&] {
    if (!armed.exchange(false)) return;
    computing.set_value();
    meetings +=
        gathered.get_future().wait_for(std::chrono::seconds(20)) == std::future_status::ready ? 1
                                                                                              : 0;
  };
  Twins twins([&](Net& net) {
    net.fill(2);
    net.push(dense_layer([&](LayerImpl& self, const Tensors& in) {
      meet();
      const auto y = dense(self, in[0]);
      y.register_hook([&](const Tensor&) { meet(); });
      return Tensors{y * 1};
    }));
    net.fill(6);
  });
  auto& backend = world().state()->backend();
  int awaited = 3;
  bool under_way = false;
  twins.watch->before = [&](const Operation& operation) {
    if (std::exchange(under_way, false))
      backend.call(backend.communication_stream(), [&] { gathered.set_value(); });
    if (operation.kind != Kind::kGather || operation.unit != awaited) return;
    computing = {};
    gathered = {};
    armed = under_way = true;
    backend.call(backend.communication_stream(),
                 [&] { computing.get_future().wait_for(std::chrono::seconds(20)); });
  };
  const auto loss = score(twins.sharded->through(twins.sharded->input()));
  EXPECT_EQ(meetings, 1);
  awaited = 1;
  twins.engine.backward(loss);
  EXPECT_EQ(meetings, 2);
  backend.drain();
}

TEST(Buffers, DelayingEitherStreamGivesTheBitsOfASerialRun) {
  const auto weights_with = [](const std::function<void(Twins&, const Operation&)>& meddle) {
    Twins twins(five_layers, {.engine = {.max_grad_norm = 1}});
    twins.watch->before = [&](const Operation& operation) { meddle(twins, operation); };
    twins.train();
    return torch::cat(twins.engine.parameters());
  };
  const auto serial =
      weights_with([](Twins&, const Operation&) { world().state()->backend().drain(); });
  for (const Lane lane : {Lane::kCompute, Lane::kCommunication}) {
    EXPECT_TRUE(serial.equal(weights_with([&](Twins& twins, const Operation& operation) {
      if (operation.lane == lane) twins.watch->pause(lane, 300);
    })));
  }
}

TEST(Buffers, TransfersThatAnErrorLeavesRunningKeepTheirMemory) {
  auto& state = *world().state();
  const auto before = detail::HostMemory::of(state).allocated();
  std::int64_t offloaded = 0;
  {
    Twins twins(five_layers, {.engine = {.offload = Offload::kOptimizer, .offload_chunk = 64}});
    twins.train(straight_through, 1);
    offloaded = detail::HostMemory::of(state).allocated() - before;
    twins.accumulate();
    twins.watch->before = [](const Operation& operation) {
      if (operation.kind == Kind::kHostWait) throw Error("no wait");
    };
    EXPECT_TRUE(refuses([&] { twins.engine.step(*twins.optimizer); }, {"no wait"}));
    EXPECT_TRUE(refuses([&] { twins.accumulate(); }, {"earlier error"}));
  }
  ASSERT_GT(offloaded, 0);
  EXPECT_EQ(detail::HostMemory::of(state).allocated() - before, offloaded);
  const auto downloaded = state.backend().make_event();
  downloaded->record(state.backend().download_stream());
  downloaded->synchronize();
}

TEST(Buffers, AnEditBringsOnlyItsOwnUnitFromTheHost) {
  Twins twins(five_layers, {.engine = {.offload = Offload::kOptimizer}});
  twins.engine.edit(twins.sharded->layer(3),
                    [](const std::string&, Tensor& whole) { whole.neg_(); });
  EXPECT_THAT(twins.watch->seen(Kind::kRefresh),
              testing::ElementsAre(testing::Field(&Operation::unit, 3)));
}

constexpr std::int64_t kSide = 128;
constexpr std::int64_t kUnitBytes = kSide * kSide * 4;

void wide_layers(Net& net, int count = 24) {
  for (int i = 0; i < count; ++i) {
    const auto layer = make_layer([](LayerImpl& self, const Tensors& in) {
      return Tensors{in[0].mm(self["weight"]).tanh()};
    });
    layer->register_parameter("weight", torch::randn({kSide, kSide}));
    net.push(layer);
  }
}

// A rank's part of any parameter here is larger than the room for scalars.
TEST(Memory, TheEngineAllocatesNothingAfterTheFirstStep) {
  Twins twins(
      [](Net& net) {
        net.add("head", {kSide, kSide});
        wide_layers(net, 6);
      },
      {.engine = {.max_grad_norm = 1}});
  const auto x = torch::randn({32, kSide}).to(device(world()));
  const auto loss = [&](Net& net) { return score(net.through(x).mm(net["head"])); };
  const auto plain = measure_device_tensors([&] { loss(*twins.plain).backward(); });
  ASSERT_GT(plain.allocated, 7 * kUnitBytes);
  for (int step = 0; step < 3; ++step) {
    for (int micro = 0; micro < 2; ++micro) {
      const auto pass =
          measure_device_tensors([&] { twins.engine.backward(loss(*twins.sharded)); });
      EXPECT_LE(std::abs(pass.allocated - plain.allocated), room_for_scalars())
          << "autograd's own temporaries, and nothing else";
      EXPECT_LE(pass.kept, room_for_scalars());
    }
    const auto update = measure_device_tensors([&] { twins.engine.step(*twins.optimizer); });
    EXPECT_EQ(update.allocated > room_for_scalars(), step == 0) << update.allocated;
  }
}

TEST(Memory, OffloadedStateTakesThreeFixedBuffersOnTheDevice) {
  constexpr std::int64_t kChunk = 1024;
  Engine engine(world(), {.offload = Offload::kOptimizer, .offload_chunk = kChunk});
  Net net(&engine, false, torch::kFloat);
  wide_layers(net, 6);
  engine.attach(net);
  AdamW optimizer(engine.parameters());
  const auto x = torch::randn({1, kSide}).to(device(world()));
  constexpr std::int64_t kBuffers = 3 * (3 * kChunk * 4);  // each with weights and two moments
  for (int step = 0; step < 3; ++step) {
    engine.backward(score(net.through(x)));
    const auto update = measure_device_tensors([&] { engine.step(optimizer); });
    EXPECT_NEAR(update.peak, step == 0 ? kBuffers : 0, room_for_scalars());
    EXPECT_EQ(engine.memory().offload_buffers, kBuffers);
  }
}

TEST(Memory, AGroupOfOneRankWithABf16StateHasOneGradientBufferForItsUnits) {
  Engine engine(
      world(),
      {.compute_dtype = torch::kBFloat16, .shard_size = 1, .state_dtype = torch::kBFloat16});
  Net net(&engine, false, torch::kBFloat16);
  wide_layers(net, 6);
  engine.attach(net);
  // Replicas compute with a copy of the weights.
  EXPECT_EQ(engine.memory().buffers, kUnitBytes + (world().size() > 1 ? kUnitBytes / 2 : 0));
}

TEST(Memory, NoRankEverHoldsTheWholeModel) {
  Engine engine(world());
  Net net(&engine, false, torch::kFloat);
  const auto share = 24 * kUnitBytes / world().size();
  EXPECT_LT(measure_device_tensors([&] { wide_layers(net); }).peak, share + (kUnitBytes * 3 / 2));
  EXPECT_LT(measure_device_tensors([&] { engine.attach(net); }).peak, share + (kUnitBytes * 9 / 2));
  const auto rewrite = [](const std::string&, Tensor& whole) { whole.mul_(2); };
  EXPECT_LT(measure_device_tensors([&] { engine.edit(net, rewrite); }).peak, 2 * kUnitBytes);
}

TEST(Memory, TwoForwardsDoNotKeepTheWholeModelsGradient) {
  Twins twins([](Net& net) { wide_layers(net); });
  const auto x = torch::randn({1, kSide}).to(device(world()));
  const auto& net = *twins.sharded;
  const auto memory = measure_device_tensors(
      [&] { twins.engine.backward(score(net.through(x)) + score(net.through(x))); });
  EXPECT_LT(memory.peak, 3 * kUnitBytes);
}

TEST(Memory, AFrozenModelHasNoGradientStorage) {
  Engine engine(world());
  Net net(&engine, false, torch::kFloat);
  wide_layers(net);
  for (const auto& parameter : net.parameters()) parameter.set_requires_grad(false);
  engine.attach(net);
  EXPECT_EQ(engine.memory().gradients, 0);
  EXPECT_NEAR(engine.memory().buffers, world().size() > 1 ? 2 * kUnitBytes : 0, 2 * 4 * 64 * 3);
}

}  // namespace
}  // namespace tandem::test
