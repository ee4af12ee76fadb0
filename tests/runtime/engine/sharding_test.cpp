#include <torch/utils.h>

#include "engine/engine_state.h"
#include "io/divisors.h"
#include "support/shared_folder.h"
#include "support/trainer.h"
#include "support/twins.h"
#include "support/windows.h"
#include "tandem/collectives.h"
#include "tandem/nn.h"
#include "tandem/weights.h"

namespace tandem::test {
namespace {

using Kind = detail::Operation::Kind;

std::vector<int> shard_sizes() { return detail::divisors_of(world().size()); }

/// Each parameter's `part`, put together from the first group's slices.
Tensors whole(const Engine& engine, int shard_size,
              const std::function<Tensor(const Tensor&)>& part) {
  Tensors all;
  for (const auto& [name, shape, begin, end, slice] : engine.named_parameters()) {
    const auto& tensor = all.emplace_back(torch::zeros({c10::multiply_integers(shape)}));
    if (world().rank() < shard_size) tensor.slice(0, begin, end).copy_(part(slice).detach());
    all_reduce(world(), tensor);
  }
  return all;
}

TEST(Sharding, EveryGroupSizeAndNumberOfBuffersMatchesTheReference) {
  for (const int size : shard_sizes()) {
    for (const int buffers : {2, 3, kAllUnits}) {
      Twins twins(
          with_head,
          {.engine = {.max_grad_norm = 0.5, .weight_buffers = buffers, .shard_size = size}});
      twins.train(through_head);
      twins.watch->forget();
      twins.train(through_head, 1);
      const int gathers = buffers == 2 ? 14 : (buffers == 3 ? 11 : 5);
      EXPECT_EQ(twins.watch->seen(Kind::kGather).size(), size > 1 ? gathers : 0);
      EXPECT_GE(twins.engine.memory().shards * size, 4 * 6 * kWidth * kWidth);
    }
  }
  EXPECT_TRUE(refuses([] { Engine(world(), {.shard_size = 5}); }, {"shard_size is 5", "divisor"}));
  EXPECT_TRUE(refuses([] { Engine(world(), {.weight_buffers = 1}); }, {"weight_buffers is 1"}));
  EXPECT_TRUE(refuses([] { Engine(world(), {.reduce_dtype = torch::kHalf}); }, {"reduce_dtype"}));
}

TEST(Sharding, WithRegisteredBuffersEverythingTravelsInPlace) {
  for (const int size : shard_sizes()) {
    Twins twins(with_head, {.engine = {.shard_size = size, .register_buffers = true}});
    twins.train(through_head);
    EXPECT_EQ(size > 1 ? twins.watch->seen(Kind::kCast).size() : 0,
              twins.watch->seen(Kind::kGather).size());
    EXPECT_TRUE(twins.watch->seen(Kind::kReduceToShard).empty());
    EXPECT_EQ(twins.engine.state().passes().executor().registered_bytes(),
              size > 1 ? twins.engine.memory().buffers + twins.engine.memory().root_buffers : 0);
  }
}

TEST(Sharding, SharedBuffersChangeNoBit) {
  if (world().device_kind() != DeviceKind::kCpu) GTEST_SKIP() << "only CPU ranks share buffers";
  for (const int size : shard_sizes()) {
    const auto train = [&](bool shares) {
      const int before = mapped_windows();
      Twins twins(with_head, {.engine = {.shard_size = size, .share_buffers = shares}});
      twins.train(through_head);
      // Each member's weight and gradient buffers: two for the units, and the root's.
      EXPECT_EQ(mapped_windows() - before, shares && size > 1 ? 6 * size : 0);
      return twins.engine.parameters();
    };
    const auto shared = train(true);
    EXPECT_TRUE(identical(shared, train(false)));
  }
}

TEST(Sharding, GroupsStayOneModelWhateverAnEditWrites) {
  Twins twins(with_head, {.engine = {.shard_size = 1}});
  twins.engine.edit(*twins.sharded,
                    [](const std::string&, Tensor& tensor) { tensor.fill_(1 + world().rank()); });
  for (const auto& slice : twins.engine.parameters()) EXPECT_TRUE((slice == 1).all().item<bool>());
}

// The gradient of "gain" is the input. Whole numbers keep every fp32 sum exact.
TEST(Sharding, Bf16RoundsEachRanksGradientOnceAndSumsInFp32) {
  constexpr std::int64_t kLength = 1000;
  constexpr int kMicroBatches = 3;
  const auto input = [](int rank, int micro) {
    torch::manual_seed((10 * rank) + micro);
    return torch::randint(1 << 16, {kLength}, torch::kFloat);
  };
  for (const int size : shard_sizes()) {
    for (const bool partly_frozen : {false, true}) {
      Engine engine(world(), {.shard_size = size, .reduce_dtype = torch::kBFloat16});
      Net net(&engine, false, torch::kFloat);
      for (int i = 0; i < 5; ++i) {
        const auto layer = make_layer(
            [](LayerImpl& self, const Tensors& in) { return Tensors{in[0] * self["gain"]}; });
        layer->add("other", {70}).set_requires_grad(!partly_frozen);
        layer->add("gain", {kLength});
        net.push(layer);
      }
      engine.attach(net);
      const Watch watch(engine);
      auto expected = torch::zeros({kLength});
      for (int micro = 0; micro < kMicroBatches; ++micro) {
        Tensors losses;
        for (int i = 0; i < 5; ++i)
          losses.push_back(
              net.call(i, {input(world().rank(), micro).to(engine.device())})[0].sum());
        engine.backward(torch::stack(losses).sum(), micro == 0 && world().rank() == 0 ? 1 : 0);
        for (int rank = 0; rank < world().size(); ++rank)
          expected += input(rank, micro).to(size > 1 ? torch::kBFloat16 : torch::kFloat);
      }
      engine.finish_gradients();
      for (const auto& [name, shape, begin, end, slice] : engine.named_parameters()) {
        if (!name.ends_with("gain")) continue;
        EXPECT_TRUE(slice.grad().cpu().equal(expected.slice(0, begin, end))) << name;
      }
    }
  }
}

TEST(Sharding, Bf16OnTheWireWorksBesideFp32ParametersInAUnit) {
  const TwinOptions options{
      .engine = {.compute_dtype = torch::kBFloat16, .reduce_dtype = torch::kBFloat16},
      .tolerance = 0x1p-6};
  Twins twins(convolutions, options);
  twins.accumulate([](const Pass& pass) { pass.backward(score(on_images(pass.net))); });
  twins.step();
}

TEST(GroupOfOne, HasOneBufferToCastIntoAndNoneInFp32WithoutReplicas) {
  constexpr std::int64_t kMatrix = detail::round_up(kWidth * kWidth, detail::kAlignment);
  for (const auto dtype : {torch::kFloat, torch::kBFloat16}) {
    const bool binds_shards = dtype == torch::kFloat && world().size() == 1;
    const auto width = binds_shards ? 0 : static_cast<std::int64_t>(c10::elementSize(dtype));
    Twins twins(with_head, {.engine = {.compute_dtype = dtype, .shard_size = 1}});
    twins.accumulate(through_head);
    EXPECT_EQ(twins.engine.memory().root_buffers, width * kMatrix);
    EXPECT_EQ(twins.engine.memory().buffers, width * (kMatrix + (2 * detail::kAlignment)));
    EXPECT_EQ((*twins.sharded)["head"].const_data_ptr() == twins.slice("head").const_data_ptr(),
              binds_shards);
  }
}

TEST(GroupOfOne, AddsUpWhatEachMicroBatchUsesAndForgetsASkippedStep) {
  // The matrices are joined, unless they differ in whether they have a gradient yet.
  const auto build = [](Net& net) {
    net.add("head", {kWidth, kWidth});
    while (net.size() < 3) {
      const auto layer = make_layer([](LayerImpl& self, const Tensors& in) {
        std::vector<nn::Affine> parts = {{self["a"]}, {self["b"]}};
        if (in.size() == 1) parts.pop_back();
        const auto y = nn::joined_linear(in[0], parts)
                           .tanh()
                           .unflatten(1, {-1, 64})
                           .mean(1)
                           .slice(1, 0, kWidth);
        return Tensors{in.size() == 1 ? y : y + self["bias"]};
      });
      layer->add("gain", {3});
      layer->add("a", {64, kWidth});
      layer->add("b", {64, kWidth});
      layer->add("bias", {kWidth});
      net.push(layer, net.size() == 1);
    }
  };
  const auto run = [](const Pass& pass) {
    auto x = pass.net.input().mm(pass.net["head"]);
    const bool uses_all = (pass.step + pass.micro + pass.rank) % 3 == 0;
    for (const int i : {0, 1, 2, 1})
      x = pass.net.call(i, uses_all ? Tensors{x, x.detach()} : Tensors{x})[0];
    pass.backward(score(x.mm(pass.net["head"])) * (pass.step == 2 ? NAN : 1.F));
  };
  for (const char* frozen : {"", "gain", "a"}) {
    SCOPED_TRACE(frozen);
    Twins twins(build, {.engine = {.max_grad_norm = 1, .shard_size = 1}});
    twins.both([&](Net& net) {
      for (int i = 0; *frozen != '\0' && i < 2; ++i) net.layer(i)[frozen].set_requires_grad(false);
    });
    twins.train(run, 5);
  }
}

TEST(GroupOfOne, KeepsNeighboursGradientsTogetherBesideFrozenParameters) {
  Twins twins(
      [](Net& net) {
        for (const char* name : {"frozen", "a", "b"}) net.add(name, {64, kWidth});
        net["frozen"].set_requires_grad(false);
      },
      {.engine = {.shard_size = 1}});
  auto& root = twins.engine.state().model().root();
  twins.engine.backward((*twins.sharded)["a"].sum());
  const auto a = root.gradients().claim(root.parameters()[1]);
  const auto b = root.gradients().claim(root.parameters()[2]);
  EXPECT_TRUE(a.is_alias_of(root.gradients().grad_shard()) && a.is_alias_of(b));
  EXPECT_EQ(a.storage_offset() + a.numel(), b.storage_offset());
}

TEST(GroupOfOne, ThatIsTheWholeWorldIssuesNoCollective) {
  if (world().size() > 1) GTEST_SKIP() << "needs a world of one rank";
  auto& backend = world().state()->backend();
  const auto issued = [&] {
    backend.drain();
    backend.communicator().poll();  // the doubles have nothing ready when first asked
    return backend.communicator().poll();
  };
  const auto before = issued();
  Twins twins(with_head);
  twins.train(through_head);
  twins.engine.edit(*twins.sharded, [] {});
  const auto value = torch::full({2}, 3.0, twins.engine.device());
  all_reduce(world(), value, ReduceOp::kMean);
  broadcast(world(), value);
  EXPECT_EQ(value.sum().item<double>(), 6);
  twins.accumulate(through_head);
  EXPECT_EQ(twins.step().exposed_communication_seconds(), 0);
  EXPECT_EQ(issued(), before);
}

TEST(GroupOfOne, StopsOnceAUnitHasWrittenToItsWeights) {
  Twins twins(
      [](Net& net) {
        net.push(dense_layer([](LayerImpl& self, const Tensors& in) {
          self["weight"].data().clamp_(-0.1, 0.1);
          return Tensors{dense(self, in[0])};
        }));
      },
      {.engine = {.shard_size = 1}});
  EXPECT_TRUE(refuses([&] { twins.accumulate(); }, {"layer0", "data()"}));
  EXPECT_TRUE(refuses([&] { twins.accumulate(); }, {"stopped at an earlier error", "data()"}));
}

TEST(Sharding, CheckpointsAndExportsMoveBetweenAllChoices) {
  for (const int from : shard_sizes()) {
    const SharedFolder folder;
    Tensors weights;
    Tensors later;
    const auto same = [](const Tensor& slice) { return slice; };
    {
      Trainer trainer(folder.path(), {.shard_size = from, .weight_buffers = kAllUnits});
      trainer.train_to(3);
      trainer.checkpoints.save(3);
      export_weights(trainer.engine, folder.path() / "export");
      weights = whole(trainer.engine, from, same);
      trainer.train_to(4);
      later = whole(trainer.engine, from, same);
    }
    for (const int to : shard_sizes()) {
      Trainer trainer(folder.path(),
                      {.seed = 1,
                       .shard_size = to,
                       .reduce_dtype = to == from ? torch::kBFloat16 : torch::kFloat});
      import_weights(trainer.engine, folder.path() / "export");
      EXPECT_TRUE(identical(whole(trainer.engine, to, same), weights));
      trainer.train_to(1);
      EXPECT_EQ(trainer.checkpoints.resume(), 3);
      EXPECT_TRUE(identical(whole(trainer.engine, to, same), weights));
      trainer.train_to(4);  // which needs the moments too
      EXPECT_LE(relative_error(torch::cat(whole(trainer.engine, to, same)), torch::cat(later)),
                to == from ? 1e-3 : 1e-6);
    }
  }
}

}  // namespace
}  // namespace tandem::test
