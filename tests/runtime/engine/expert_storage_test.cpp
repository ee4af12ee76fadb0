// Where experts that are shared out lie, and how a program sees and changes them.
#include <torch/utils.h>

#include <random>

#include "engine/engine_state.h"
#include "engine/state_dict.h"
#include "kernels/table.h"
#include "runtime/engine/expert_net.h"
#include "support/shared_folder.h"
#include "tandem/checkpoints.h"
#include "tandem/expert_weights.h"
#include "tandem/fp8.h"
#include "tandem/freeze.h"
#include "tandem/optim.h"

namespace tandem::test {
namespace {

TEST(ExpertStorage, ALayoutGivesEachElementToOneOfTheRanksThatComputeWithIt) {
  using detail::Layout;
  std::mt19937 random(1);
  const auto below = [&](std::size_t limit) { return static_cast<int>(random() % limit); };
  for (int round = 0; round < 100; ++round) {
    const int expert_size = 1 + below(4);
    const int ranks = expert_size * (1 + below(3));
    std::vector<Layout::Request> requests(below(6));
    for (auto& request : requests)
      request = {std::int64_t{below(150)} * expert_size, below(4) == 0 ? 4 : 2, below(2) == 0};
    const Layout first(requests, 0, ranks, expert_size);
    for (std::size_t i = 0; i < requests.size(); ++i) {
      const int sharers = requests[i].experts ? expert_size : 1;
      std::vector<int> owners(requests[i].count);
      for (int rank = 0; rank < ranks; ++rank) {
        const Layout layout(requests, rank, ranks, expert_size);
        const auto& slot = layout.slots[i];
        EXPECT_EQ(slot.count * sharers, requests[i].count);
        EXPECT_EQ(slot.first, rank % sharers * slot.count);
        EXPECT_GE(slot.begin, slot.first);
        EXPECT_LE(slot.end, slot.first + slot.count);
        EXPECT_LE(slot.shard_start + slot.end - slot.begin, layout.shard_length);
        EXPECT_EQ(first.slots[i].range_of(rank).begin, slot.begin);
        for (auto element = slot.begin; element < slot.end; ++element) ++owners.at(element);
      }
      EXPECT_THAT(owners, testing::Each(1));
    }
  }
}

TEST(ExpertStorage, ForwardSeesTheRanksOwnExpertsAndAnEditSeesAll) {
  const auto test = [](const EngineOptions& options) {
    const int size = options.expert_size;
    Twins twins(with_experts, {.engine = options});
    const auto experts = (*twins.sharded)["experts"];
    const auto own = twins.masters.at("experts").chunk(size).at(world().rank() % size);
    EXPECT_TRUE(experts.equal(own));
    EXPECT_EQ(expert_group(experts),
              size > 1 ? std::optional(ProcessGroup(world(), size)) : std::nullopt);
    EXPECT_FALSE(expert_group((*twins.sharded)["head"]));
    EXPECT_FALSE(expert_group((*twins.plain)["experts"]));

    twins.engine.edit(*twins.sharded, [&](const std::string& name, Tensor& whole) {
      EXPECT_TRUE(whole.equal(twins.masters.at(name))) << name;
      EXPECT_EQ(holds_experts(whole), name.find("expert") != std::string::npos);
      EXPECT_FALSE(expert_group(whole));
      whole.copy_(whole.flip(0));
      twins.masters.at(name).copy_(whole);
      (*twins.plain)[name].copy_(whole);
    });
    twins.train(through_experts, 1);
  };
  for_expert_sizes({}, test, 1);
}

TEST(ExpertStorage, WritesToSlicesReachForward) {
  for (const auto offload : {Offload::kNone, Offload::kOptimizer}) {
    for_expert_sizes({.offload = offload}, [](const EngineOptions& options) {
      Twins twins(with_experts, {.engine = options});
      static_cast<void>((*twins.sharded)["experts"].data_ptr());  // so that checksums are taken
      twins.engine.edit_slices([&] {
        for (const auto& slice : twins.engine.parameters()) slice.mul_(0.5);
        for (const auto& [name, master] : twins.masters)
          (*twins.plain)[name].copy_(master.mul_(0.5));
      });
      twins.train(through_experts, 1);
    });
  }
}

TEST(ExpertStorage, ExpertsAreThereOnlyInsideTheirUnitAndMayNotBeWritten) {
  for_expert_sizes({}, [](const EngineOptions& options) {
    const auto build = [](Net& net) {
      const auto layer = expert_layer();
      layer->run = [](LayerImpl& self, const Tensors& in) {
        self["experts"].data().clamp_(-0.1, 0.1);
        return Tensors{dense(self, in[0])};
      };
      net.push(layer);
    };
    Twins twins(build, {.engine = options});
    EXPECT_TRUE(refuses<c10::Error>([&] { (*twins.sharded)["layer0.experts"].sum(); },
                                    {"layer0", "are not here"}));
    EXPECT_TRUE(refuses([&] { twins.accumulate(); }, {"layer0", "data()"}));
  });
}

TEST(ExpertStorage, FrozenExpertsKeepTheirFingerprintsAndCanBeEdited) {
  Tensor expected;
  const auto test = [&](const EngineOptions& options) {
    const auto build = [](Net& net) {
      const auto layer = expert_layer();
      freeze((*layer)["experts"]);
      net.push(layer);
    };
    Twins twins(build, {.engine = options});
    const auto fingerprint = [&] {
      const auto slice = detail::StateDict(twins.engine).frozen_slices().at(0);
      const auto own = static_cast<std::int64_t>(slice.origin->fingerprint);
      // In halves, whose sums do not overflow.
      const auto halves =
          torch::tensor({own & 0xffffffff, own >> 32}) * (slice.is_first_replica ? 1 : 0);
      all_reduce(world(), halves);
      return (halves[1] + halves[0].bitwise_right_shift(32)).bitwise_left_shift(32) |
             (halves[0] & 0xffffffff);
    };
    const auto before = fingerprint();
    twins.engine.edit(*twins.sharded, [&](const std::string& name, Tensor& whole) {
      if (name == "layer0.experts") whole.copy_((*twins.plain)[name].neg_());
    });
    const auto both = torch::stack({before, fingerprint()});
    if (!expected.defined()) expected = both;
    EXPECT_TRUE(both.equal(expected));
    EXPECT_FALSE(both[0].equal(both[1]));
    twins.train(straight_through, 1);
  };
  for_expert_sizes({}, test, 1);
}

// What a unit whose experts only multiply its input costs in a step, beside its dense weights.
struct ExpertCost {
  EngineMemory memory;
  std::uint64_t collectives = 0;
  bool computes_with_slice = false;
};

ExpertCost cost_of_experts(EngineOptions options, std::int64_t elements, bool frozen = false) {
  options.expert_size = world().size();
  Engine engine(world(), options);
  Net net(&engine, false, options.compute_dtype);
  const void* in_forward = nullptr;
  const auto layer = dense_layer([&](LayerImpl& self, const Tensors& in) {
    in_forward = self["experts"].const_data_ptr();
    return Tensors{dense(self, in[0]) * self["experts"].sum()};
  });
  mark_experts(layer->add("experts", {world().size(), elements}));
  if (frozen) freeze((*layer)["experts"]);
  net.push(layer);
  engine.attach(net);
  auto& backend = world().state()->backend();
  const auto issued = [&] {
    backend.drain();
    backend.communicator().poll();  // the doubles have nothing ready when first asked
    return backend.communicator().poll();
  };
  const auto before = issued();
  engine.backward(net.through(net.input()).sum());
  engine.finish_gradients();
  const auto slice = detail::StateDict(engine).all_slices().back().values;
  return {engine.memory(), issued() - before, in_forward == slice.const_data_ptr()};
}

TEST(ExpertStorage, ExpertsOfOneRankAreNeitherSentNorCopied) {
  if (world().size() == 1) GTEST_SKIP() << "needs several ranks";
  constexpr std::int64_t kElements = 1 << 12;
  const auto bf16 = torch::kBFloat16;
  // The bytes that each element of the rank's experts takes in the buffers: a cast of the weights,
  // or an fp32 gradient in each of two buffers that is then rounded.
  for (const auto& [options, bytes] :
       {std::pair(EngineOptions{}, 0), std::pair(EngineOptions{.reduce_dtype = bf16}, 0),
        std::pair(EngineOptions{.compute_dtype = bf16}, 2),
        std::pair(EngineOptions{.compute_dtype = bf16, .state_dtype = bf16}, 8)}) {
    const auto none = cost_of_experts(options, 0);
    const auto some = cost_of_experts(options, kElements);
    EXPECT_EQ(some.collectives, none.collectives);
    EXPECT_EQ(some.memory.buffers - none.memory.buffers, bytes * kElements);
    EXPECT_EQ(some.computes_with_slice, options.compute_dtype == options.state_dtype);
    const auto state_bytes = kElements * static_cast<int>(c10::elementSize(options.state_dtype));
    EXPECT_EQ(some.memory.shards - none.memory.shards, state_bytes);
    EXPECT_EQ(some.memory.gradients - none.memory.gradients, state_bytes);

    const auto frozen = cost_of_experts(options, kElements, true);
    EXPECT_EQ(frozen.collectives, none.collectives);
    EXPECT_EQ(frozen.memory.buffers, none.memory.buffers);
    EXPECT_TRUE(frozen.computes_with_slice);
  }
}

TEST(ExpertStorage, CheckpointsMoveBetweenAllSizes) {
  const SharedFolder folder;
  Tensors expected;
  std::int64_t steps = 0;
  // Each size resumes from the one before it, and so needs its moments.
  const auto train = [&](const EngineOptions& options) {
    Engine engine(world(), options);
    torch::manual_seed(1);
    Net net(&engine, false, torch::kFloat);
    with_experts(net);
    engine.attach(net);
    AdamW optimizer(engine.parameters(), {.lr = 0.01, .eps = 0.01});
    Checkpoints checkpoints(world(), folder.path());
    checkpoints.track("model", engine);
    checkpoints.track("optimizer", optimizer);
    const auto step = [&] {
      torch::manual_seed((100 * steps) + world().rank());
      engine.backward(experts_loss(net));
      engine.step(optimizer);
      return join_slices(engine);
    };
    EXPECT_EQ(checkpoints.resume().value_or(0), steps);
    const auto weights = step();
    for (std::size_t i = 0; i < expected.size(); ++i)
      EXPECT_LE(relative_error(weights[i], expected[i]), 1e-5) << i;
    checkpoints.save(++steps);
    expected = step();
  };
  for_expert_sizes({}, train, 1);
  train({});
}

TEST(ExpertStorage, ExpertsAreNeverInFp8) {
  if (!detail::kernels::has_fp8(device(world()))) GTEST_SKIP() << "this device has no FP8";
  Engine engine(world(), {.compute_dtype = torch::kBFloat16,
                          .fp8 = true,
                          .fp8_min_width = 0,
                          .expert_size = world().size()});
  Net net(&engine, false, torch::kBFloat16);
  const auto layer =
      make_layer([](LayerImpl& self, const Tensors&) { return Tensors{self["experts"].clone()}; });
  allow_fp8({layer->add("weight", {48, 16})});
  const auto experts = layer->add("experts", {std::int64_t{16} * world().size(), 16});
  const auto expected = experts.detach().to(torch::kBFloat16).chunk(world().size());
  allow_fp8({experts});
  mark_experts(experts);
  net.push(layer);
  engine.attach(net);
  EXPECT_EQ(engine.fp8_layers().in_fp8, 1);
  EXPECT_TRUE(net.call(0, {})[0].cpu().equal(expected.at(world().rank())));
}

// Builds a net and attaches it.
void attach_with(const EngineOptions& options, const Build& build) {
  Engine engine(world(), options);
  Net net(&engine, false, torch::kFloat);
  build(net);
  engine.attach(net);
}

TEST(ExpertStorage, SizesThatDoNotDivideAreRefusedWithThoseThatWould) {
  const int ranks = world().size();
  const auto* sizes = ranks == 4 ? "ranks: 1, 2 or 4" : "ranks: 1";
  for (const int size : {0, ranks + 1}) {
    EXPECT_TRUE(refuses([&] { Engine(world(), {.expert_size = size}); },
                        {"expert_size is " + std::to_string(size), sizes}));
  }
  if (ranks == 1) return;
  EXPECT_TRUE(refuses([&] { Engine(world(), {.shard_size = 1, .expert_size = ranks}); },
                      {"ranks of a shard group: 1"}));

  const std::int64_t count = ranks == 4 ? 6 : ranks + 1;
  const auto misfit = detail::concat("expert_size ", ranks, " does not divide the ", count,
                                     " experts of 'odd'; use ", ranks == 4 ? "1 or 2" : "1");
  const auto layer = dense_layer();
  mark_experts(layer->add("odd", {count, 3}));
  EXPECT_TRUE(
      refuses([&] { attach_with({.expert_size = ranks}, [&](Net& net) { net.push(layer); }); },
              {"[shard]", misfit}));
  EXPECT_EQ((*layer)["odd"].cpu().size(0), count);  // it was not consumed
  const auto in_root = [&](Net& net) { mark_experts(net.add("odd", {count, 3})); };
  EXPECT_TRUE(refuses([&] { attach_with({.expert_size = ranks}, in_root); }, {"[attach]", misfit}));
  EXPECT_TRUE(refuses([&] { attach_with({.expert_size = ranks}, five_layers); },
                      {"has no experts", "mark_experts"}));
}

TEST(ExpertStorage, MarksThatCannotWorkAreRefused) {
  EXPECT_TRUE(refuses([] { mark_experts(torch::ones({})); }, {"[mark_experts]", "dimension 0"}));
  EXPECT_TRUE(refuses([] { mark_experts(torch::ones({2}, torch::kInt)); }, {"floating-point"}));
  const auto late = [](Net& net) {
    net.fill(1);
    mark_experts(net["layer0.weight"]);
  };
  EXPECT_TRUE(refuses([&] { attach_with({}, late); }, {"sharded already"}));
  const auto adapted = [](Net& net) {
    const auto layer = adapted_layer();
    mark_experts((*layer)["weight"]);
    net.push(layer);
  };
  EXPECT_TRUE(refuses([&] { attach_with({}, adapted); }, {"'layer0.weight' has an adapter"}));
  if (world().size() == 1) return;
  const auto early = [](Net& net) {
    net.push(expert_layer());
    expert_group(net["layer0.experts"]);
  };
  EXPECT_TRUE(refuses([&] { attach_with({.expert_size = world().size()}, early); },
                      {"[expert_group]", "attach"}));
}

TEST(ExpertStorage, RanksThatDisagreeOnTheSizeOrOnAMarkAreNamed) {
  if (world().size() == 1) GTEST_SKIP() << "needs several ranks";
  const bool odd = world().rank() == 1;
  EXPECT_TRUE(refuses([&] { attach_with({.expert_size = odd ? 1 : world().size()}, with_experts); },
                      {"rank 1 has expert_size 1"}));
  const auto marks = [&](Net& net) {
    const auto weight = net.add("w", {expert_count()});
    if (odd) mark_experts(weight);
  };
  EXPECT_TRUE(refuses([&] { attach_with({}, marks); }, {"rank 1 has parameter 'w'", "as experts"}));
}

}  // namespace
}  // namespace tandem::test
