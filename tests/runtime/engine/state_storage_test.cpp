// Shards that are offloaded or in bf16.
#include <torch/utils.h>

#include <algorithm>

#include "support/twins.h"
#include "tandem/collectives.h"
#include "tandem/verify.h"

namespace tandem::test {
namespace {

constexpr EngineOptions kOffloadedState = {.offload = Offload::kOptimizer};
constexpr EngineOptions kBf16State = {.state_dtype = torch::kBFloat16};

std::vector<EngineOptions> ways_to_store_state() {
  std::vector<EngineOptions> all;
  constexpr EngineOptions kBoth = {.offload = Offload::kOptimizer, .state_dtype = torch::kBFloat16};
  for (auto options : {kOffloadedState, kBf16State, kBoth}) {
    all.push_back(options);
    options.compute_dtype = torch::kBFloat16;
    all.push_back(options);
    options.register_buffers = true;
    all.push_back(options);
    options.shard_size = world().size() == 4 ? 2 : 1;
    all.push_back(options);
  }
  return all;
}

// In bf16, BatchNorm's parameters give its units a second segment.
TEST(StateStorage, EditsReachForwardAndAllReplicas) {
  const std::vector<std::pair<Build, std::function<Tensor(Net&)>>> models = {
      {with_head, [](Net& net) { return net.through(net.input()).mm(net["head"]); }},
      {convolutions, on_images}};
  int number = 0;
  for (const auto& options : ways_to_store_state()) {
    for (const auto& [build, forward] : models) {
      SCOPED_TRACE(number++);
      Twins twins(build, {.engine = options});
      const bool is_first_replica = options.shard_size == 0 || world().rank() < options.shard_size;
      twins.engine.edit(*twins.sharded, [&](const std::string& name, Tensor& whole) {
        EXPECT_EQ(whole.scalar_type(), torch::kFloat);
        const auto start = twins.masters.at(name);
        EXPECT_TRUE(whole.equal(start.to(options.state_dtype).to(torch::kFloat))) << name;
        const auto edited = start * -0.7;
        whole.copy_(is_first_replica ? edited : start);
        (*twins.plain)[name].copy_(edited.to(options.state_dtype));
      });
      twins.expect_same(forward);

      twins.engine.edit_slices([&] {
        for (const auto& slice : twins.engine.parameters()) slice.mul_(is_first_replica ? 2 : 3);
        for (const auto& parameter : twins.plain->parameters()) parameter.mul_(2);
      });
      twins.expect_same(forward);
    }
  }
}

TEST(StateStorage, NoticesWritesBehindTheEnginesBack) {
  for (const auto& options : {kOffloadedState, kBf16State}) {
    for (const bool through_pointer : {false, true}) {
      Twins twins(five_layers, {.engine = options});
      const torch::NoGradGuard no_grad;
      const auto slices = twins.engine.parameters();  // each rank has some of the first layer
      const auto slice =
          *std::ranges::find_if(slices, [](const Tensor& each) { return each.numel() > 0; });
      (through_pointer ? torch::from_blob(slice.data_ptr(), {1}, slice.options()) : slice).fill_(7);
      const auto forward = [&] { twins.sharded->through(twins.sharded->input()); };
      if (!through_pointer || options.offload == Offload::kNone) {
        EXPECT_TRUE(refuses(forward, {"behind the engine's back"}));
        continue;
      }
      // Forward does not read a shard on the host, and takes no checksum of it.
      forward();
      EXPECT_TRUE(refuses([&] { twins.engine.edit_slices([] {}); }, {"behind the engine's back"}));
      const auto steps = [&] {
        const torch::AutoGradMode with_gradients(true);
        for (int step = 0; step < 2; ++step) {  // a GPU reports it one step late
          twins.engine.backward(score(twins.sharded->through(twins.sharded->input())));
          twins.engine.step(*twins.optimizer);
        }
      };
      EXPECT_TRUE(refuses(steps, {"behind the engine's back"}));
    }
  }
}

TEST(StateStorage, GradientsAreThoseOfThePlainModel) {
  for (auto options : ways_to_store_state()) {
    for (const auto reduce_dtype : {torch::kFloat, torch::kBFloat16}) {
      options.reduce_dtype = reduce_dtype;
      const auto build = [](Engine& engine) {
        auto net = std::make_shared<Net>(&engine, false, engine.compute_dtype());
        with_head(*net);
        net->layer(2)["bias"].requires_grad_(false);  // so that its gradient shard is packed
        return net;
      };
      const auto loss = [](const auto& net) {
        return score(net->through(net->input()).mm((*net)["head"]));
      };
      const auto report = verify(world(), build, loss, {.engine = options});
      EXPECT_TRUE(report.ok) << report.message;
    }
  }
}

TEST(StateStorage, ReportsWhatIsOnTheDevice) {
  const auto memory_with = [](EngineOptions options) {
    options.compute_dtype = torch::kBFloat16;
    return Twins(with_head, {.engine = options}).engine.memory();
  };
  const auto plain = memory_with({});
  EXPECT_EQ(plain.offloaded_shards + plain.compute_shards + plain.offload_buffers, 0);

  const auto offloaded = memory_with(kOffloadedState);
  EXPECT_EQ(offloaded.shards, 0);
  EXPECT_EQ(offloaded.offloaded_shards, plain.shards);
  EXPECT_EQ(offloaded.compute_shards, plain.shards / 2);
  EXPECT_EQ(offloaded.gradients, plain.gradients);

  const auto halved = memory_with(kBf16State);
  EXPECT_EQ(halved.shards, plain.shards / 2);
  EXPECT_EQ(halved.gradients, plain.gradients / 2);
  EXPECT_EQ(halved.compute_shards, 0);
}

// This rank's slice of a gradient of 1 and then 256 of 2^-10. Each of those is under half of bf16's
// step at the sum, so rounding to nearest would leave 1.
Tensor sum_of_small_gradients(EngineOptions options) {
  options.state_dtype = torch::kBFloat16;
  Engine engine(world(), options);
  const auto net = std::make_shared<Net>(&engine, false, torch::kFloat);
  const auto layer = make_layer(
      [](LayerImpl& self, const Tensors& in) { return Tensors{(self["weight"] * in[0]).sum()}; });
  layer->add("weight", {1536 * std::int64_t{world().size()}});
  net->push(layer);
  engine.attach(*net);
  for (int i = 0; i <= 256; ++i) {
    const auto gradient = torch::full({1}, i == 0 ? 1 : 0x1p-10, engine.device());
    engine.backward(net->through(gradient), i == 0 ? 1 : 0);
  }
  engine.finish_gradients();
  EXPECT_EQ(engine.parameters()[0].grad().scalar_type(), torch::kBFloat16);
  return engine.parameters()[0].grad().to(torch::kFloat);
}

// An element takes each step of 2^-7 with a chance of 1/8, which gives it a deviation of 0.041, and
// the mean of 1,536 one of 0.001. With the same bits for all micro-batches the first would be 0.66.
TEST(StateStorage, KeepsManySmallGradientsInBf16) {
  for (const auto& options : {EngineOptions{}, EngineOptions{.reduce_dtype = torch::kBFloat16},
                              EngineOptions{.shard_size = 1}}) {
    const auto sum = sum_of_small_gradients(options);
    EXPECT_NEAR(sum.mean().item<double>(), 1.25, 0.006);
    EXPECT_LT(sum.std().item<double>(), 0.06);
    if (options.shard_size != 1) continue;
    auto largest = sum.clone();
    all_reduce(world(), largest, ReduceOp::kMax);
    EXPECT_TRUE(sum.equal(largest));
  }
}

TEST(StateStorage, RoundsGradientsByTheSeed) {
  const auto sum = sum_of_small_gradients({.rounding_seed = 1});
  EXPECT_TRUE(sum.equal(sum_of_small_gradients({.rounding_seed = 1})));
  EXPECT_FALSE(sum.equal(sum_of_small_gradients({.rounding_seed = 2})));
}

TEST(StateStorage, RefusesBadOptions) {
  const auto start = [](const EngineOptions& options) {
    return [options] { const Engine engine(world(), options); };
  };
  EXPECT_TRUE(refuses(start({.offload_chunk = 0}), {"offload_chunk is 0", "multiple of 64"}));
  EXPECT_TRUE(refuses(start({.offload_chunk = 100}), {"offload_chunk is 100"}));
  EXPECT_TRUE(refuses(start({.state_dtype = torch::kHalf}), {"state_dtype is Half"}));
  EXPECT_TRUE(refuses(start({.fp8 = true}), {"compute_dtype is Float", "kBFloat16 with fp8"}));
  EXPECT_TRUE(refuses(start({.fp8_min_width = -1}), {"fp8_min_width is -1"}));
}

TEST(StateStorage, RanksMustHaveTheSameOptions) {
  if (world().size() == 1) GTEST_SKIP();
  for (const auto& [name, options] :
       {std::pair{"offload", kOffloadedState}, std::pair{"state_dtype", kBf16State},
        std::pair{"rounding_seed", EngineOptions{.rounding_seed = 1}}}) {
    Engine engine(world(), is_last_rank() ? options : EngineOptions());
    const auto net = std::make_shared<Net>(&engine, false, torch::kFloat);
    five_layers(*net);
    EXPECT_TRUE(refuses([&] { engine.attach(*net); }, {name}));
  }
}

}  // namespace
}  // namespace tandem::test
