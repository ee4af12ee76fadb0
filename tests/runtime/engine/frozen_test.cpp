// Parameters that are frozen for good.
#include <torch/nn/modules/batchnorm.h>
#include <torch/utils.h>

#include "engine/fingerprint.h"
#include "support/shared_folder.h"
#include "support/twins.h"
#include "tandem/freeze.h"
#include "tandem/trace.h"
#include "tandem/train/ema.h"
#include "tandem/verify.h"
#include "tandem/weights.h"

namespace tandem::test {
namespace {

Layer frozen_layer() {
  auto layer = dense_layer();
  freeze(*layer);
  return layer;
}

// A frozen root with a tied matrix, and units that are frozen wholly, partly and not at all. The
// first unit's input needs no gradient, so backward does not reach it.
void partly_frozen(Net& net) {
  net.register_parameter("tied", net.add("head", {kWidth, kWidth}));
  freeze(net["tied"]);
  net.push(frozen_layer());
  net.push(adapted_layer());
  net.push(frozen_layer());
  net.push(dense_layer());
  net.push(adapted_layer());
}

Tensor between_tied(Net& net) { return net.through(net.input().mm(net["tied"])).mm(net["head"]); }
void through_tied(const Pass& pass) { pass.backward(score(between_tied(pass.net))); }

std::vector<EngineOptions> ways_to_shard() {
  std::vector<EngineOptions> all;
  for (const auto dtype : {torch::kFloat, torch::kBFloat16}) {
    all.push_back({.compute_dtype = dtype});
    all.push_back({.compute_dtype = dtype, .weight_buffers = kAllUnits});
    all.push_back({.compute_dtype = dtype, .memory_budget = 1 << 30, .share_buffers = false});
    all.push_back({.compute_dtype = dtype, .register_buffers = true});
    for (const int size : {1, 2}) {
      if (world().size() > size && world().size() % size == 0)
        all.push_back({.compute_dtype = dtype, .shard_size = size});
    }
  }
  return all;
}

TEST(FrozenSharding, TrainsAsPlainLibtorchDoes) {
  int number = 0;
  for (const auto& options : ways_to_shard()) {
    for (const bool recompute : {false, true}) {
      SCOPED_TRACE(number++);
      Twins twins(partly_frozen, {.engine = options, .recompute = recompute});
      twins.train(through_tied, 2);
      twins.expect_same(between_tied);
    }
  }
}

TEST(FrozenSharding, AnEditReachesForwardAndAllReplicas) {
  for (const auto& options : ways_to_shard()) {
    Twins twins(partly_frozen, {.engine = options});
    twins.train(through_tied, 1);  // leaves the old weights in the buffers
    const int group = options.shard_size > 0 ? options.shard_size : world().size();
    const bool is_first_replica = world().rank() < group;
    twins.engine.edit(*twins.sharded, [&](const std::string& name, Tensor& whole) {
      EXPECT_EQ(whole.scalar_type(), torch::kFloat);
      if (!is_frozen(whole)) return;
      const auto plain = (*twins.plain)[name];
      EXPECT_TRUE(whole.equal(plain.to(torch::kFloat))) << name;
      if (name.ends_with("gain")) return;
      whole.view({-1})[0].fill_(is_first_replica ? 0.3 : 7);  // only one rank has this element
      plain.view({-1})[0].fill_(0.3);
    });
    twins.train(through_tied, 1);
  }
}

TEST(Frozen, IsStoredOnceInTheComputeDtypeAndTakesNoRoomForGradients) {
  constexpr std::int64_t kLarge = 64 * 120;
  constexpr std::int64_t kSmall = 64 * 12;
  const auto build = [](Net& net) {
    freeze(net.add("table", {kLarge}));
    for (int i = 0; i < 4; ++i) {
      const auto layer = make_layer({});
      freeze(layer->add("large", {kLarge}));
      layer->add("small", {kSmall});
      net.push(layer);
    }
  };
  const std::int64_t ranks = world().size();
  for (const auto dtype : {torch::kFloat, torch::kBFloat16}) {
    const Twins twins(build, {.engine = {.compute_dtype = dtype}});
    const auto width = static_cast<std::int64_t>(c10::elementSize(dtype));
    const auto memory = twins.engine.memory();
    EXPECT_EQ(memory.frozen, 5 * kLarge * width / ranks);
    EXPECT_EQ(memory.shards, 4 * kSmall * 4 / ranks);
    EXPECT_EQ(memory.gradients, memory.shards);
    if (ranks == 1) {
      EXPECT_EQ(memory.root_buffers, 0);
      EXPECT_EQ(memory.buffers, dtype == torch::kFloat ? 0 : kSmall * width);
    } else {
      EXPECT_EQ(memory.root_buffers, kLarge * width);
      EXPECT_EQ(memory.buffers, 2 * (((kLarge + kSmall) * width) + (kSmall * 4)));
    }
    EXPECT_EQ(twins.engine.parameters().size(), 4);
    EXPECT_EQ(twins.engine.frozen_parameters().size(), 5);
    EXPECT_EQ(twins.engine.frozen_parameters().back().name, "layer3.large");
  }
}

TEST(Frozen, AWhollyFrozenUnitIsNotReducedAndCanBeTraced) {
  const SharedFolder folder;
  Twins twins(partly_frozen);
  Trace trace(world());
  twins.accumulate(through_tied);
  twins.step();
  trace.write(folder.path() / "trace.json");
  std::vector<int> opened;
  for (const auto& each : twins.watch->seen(detail::Operation::Kind::kOpen))
    opened.push_back(each.unit);
  EXPECT_THAT(opened, testing::ElementsAre(4, 3, 1));
}

TEST(Frozen, BatchNormAndEmptyParametersKeepTheirDtypesBesideHalfPrecisionOnes) {
  const auto build = [](Net& net) {
    const torch::nn::BatchNorm1d norm(kWidth);
    norm->weight.detach().copy_(torch::randn({kWidth}));
    const auto layer = dense_layer([norm = norm.ptr()](LayerImpl& self, const Tensors& in) {
      return Tensors{norm->forward(dense(self, in[0])) * self["scalar"]};
    });
    layer->register_module("norm", norm);
    layer->add("scalar", {});
    NamePatterns patterns("frozen", {"weight", "scalar"});
    freeze(*layer, patterns);
    freeze(net.add("empty", {0, 3}));
    net.fill(1);
    net.push(layer);
  };
  Twins twins(build, {.engine = {.compute_dtype = torch::kBFloat16}});
  EXPECT_EQ((*twins.sharded)["layer1.norm.weight"].scalar_type(), torch::kFloat);
  EXPECT_EQ((*twins.sharded)["layer1.weight"].scalar_type(), torch::kBFloat16);
  twins.train();
  twins.engine.edit(*twins.sharded, [&](const std::string& name, Tensor& whole) {
    EXPECT_TRUE(!is_frozen(whole) || whole.equal((*twins.plain)[name].to(torch::kFloat))) << name;
  });
}

TEST(Frozen, TurningRequiresGradOnIsRefusedUntilItIsOffAgain) {
  Twins twins(partly_frozen);
  for (const auto* name : {"layer1.weight", "layer0.bias", "head"}) {
    (*twins.sharded)[name].set_requires_grad(true);
    EXPECT_TRUE(refuses([&] { between_tied(*twins.sharded); },
                        {std::string("turned on for '") + name, "requires_grad_(false)"}));
    (*twins.sharded)[name].set_requires_grad(false);
  }
  // The reversible kind works beside it.
  twins.both([](Net& net) { net["layer1.a"].set_requires_grad(false); });
  twins.train(through_tied, 1);
  twins.both([](Net& net) { net["layer1.a"].set_requires_grad(true); });
  twins.train(through_tied, 1);
}

TEST(Frozen, IsChosenBeforeTheParameterIsSharded) {
  Engine engine(world());
  Net net(&engine, false, torch::kFloat);
  const auto layer = dense_layer();
  NamePatterns patterns("--freeze", {"layer0.weight", "tied"});
  freeze(*layer, patterns, "layer0.");
  net.push(layer);
  net.register_parameter("tied", net.add("head", {kWidth}));
  freeze(net, patterns);
  patterns.check_all_matched();
  EXPECT_TRUE(is_frozen(net["head"]) && is_frozen(net["layer0.weight"]));
  EXPECT_FALSE(is_frozen(net["layer0.bias"]));
  EXPECT_TRUE(refuses([&] { freeze(net); }, {"'layer0.bias' has been sharded already"}));
  EXPECT_TRUE(refuses([] { freeze(torch::ones({1}, torch::kLong)); }, {"floating-point"}));

  const auto thawed = frozen_layer();
  (*thawed)["gain"].set_requires_grad(true);
  EXPECT_TRUE(refuses([&] { net.push(thawed); }, {"turned on for 'gain'"}));
}

TEST(Frozen, WeightsAreGuardedLikeOthers) {
  const auto use_and_write = [](const char* name, const std::function<void(const Tensor&)>& write,
                                const char* words) {
    Twins twins([&](Net& net) {
      freeze(net.add("head", {kWidth, kWidth}));
      net.push(adapted_layer());
    });
    twins.train(through_head, 1);
    EXPECT_TRUE(refuses<std::exception>(
        [&] {
          write((*twins.sharded)[name]);
          twins.engine.backward(score(twins.sharded->through(twins.sharded->input())));
          twins.engine.step(*twins.optimizer);
          check_weights(twins.engine);  // a GPU tells of a step only later
        },
        {words}));
  };
  use_and_write("layer0.weight", [](const Tensor& weight) { weight.sum(); }, "are not here");
  use_and_write("head", [](const Tensor& weight) { weight.add_(1); }, "'head' was changed");
  use_and_write("head", [](const Tensor& weight) { weight.data().add_(1); }, "through data()");
}

TEST(Frozen, AnAdapterMustFitAndBeInTheModelAndOnAWeightOfItsOwn) {
  const auto attach = [](const std::function<void(Net&, const Tensor&)>& adapt) {
    return [=] {
      Engine engine(world());
      Net net(&engine, false, torch::kFloat);
      net.add("a", {2, 5});
      net.add("b", {4, 2});
      adapt(net, net.add("weight", {4, 5}));
      engine.attach(net);
    };
  };
  EXPECT_TRUE(refuses(attach([](Net& net, const Tensor& weight) {
                        declare_adapter(weight, net["b"], net["a"], 1);
                      }),
                      {"[4, 5], [4, 2] and [2, 5]"}));
  EXPECT_TRUE(refuses(attach([](Net& net, const Tensor& weight) {
                        declare_adapter(weight, torch::ones({2, 5}), net["b"], 1);
                      }),
                      {"adapter of 'weight' is not in the model"}));
  EXPECT_TRUE(refuses(attach([](Net& net, const Tensor& weight) {
                        declare_adapter(net.register_parameter("tied", weight), net["a"], net["b"],
                                        1);
                      }),
                      {"'weight' and 'tied' are tied"}));
}

TEST(Frozen, PassesVerify) {
  for (const auto dtype : {torch::kFloat, torch::kBFloat16}) {
    const auto build = [&](Engine& engine) {
      auto net = std::make_shared<Net>(&engine, true, dtype);
      partly_frozen(*net);
      return net;
    };
    const auto report =
        verify(world(), build, [](const auto& net) { return score(between_tied(*net)); },
               {.engine = {.compute_dtype = dtype}});
    EXPECT_TRUE(report) << report.message;
    EXPECT_THAT(report.message, testing::HasSubstr("all 7 gradients"));
  }
}

TEST(Frozen, TakesNoRoomInAMovingAverage) {
  Twins twins(partly_frozen);
  train::Ema ema(twins.engine, *twins.sharded, {.frozen = true});
  std::int64_t trained = 0;
  for (const auto& slice : twins.engine.parameters()) trained += slice.numel();
  EXPECT_EQ(ema.bytes(), 4 * trained);
  twins.accumulate(through_tied);
  ema.update(twins.step());  // the first one copies the weights
  ema.with_average([&] { twins.expect_same(between_tied); });
  twins.train(through_tied, 1);
}

TEST(Fingerprint, OfPartsAddsUpAndShowsAnyChangeButNotTheDtype) {
  const auto values = (torch::arange(150'000) % 251 - 100).to(device(world()), torch::kFloat);
  const auto whole = detail::fingerprint_of(values, 0);
  for (const std::int64_t cut : {0, 1, 1024, 70'001}) {
    EXPECT_EQ(detail::fingerprint_of(values.slice(0, 0, cut), 0) +
                  detail::fingerprint_of(values.slice(0, cut), cut),
              whole);
  }
  EXPECT_EQ(detail::fingerprint_of(values.to(torch::kBFloat16), 0), whole);
  EXPECT_NE(detail::fingerprint_of(-values, 0), whole);
  for (const std::int64_t other : {6, 5 + 1024, 149'999}) {
    const auto swapped = values.clone();
    swapped[5].copy_(values[other]);
    swapped[other].copy_(values[5]);
    EXPECT_NE(detail::fingerprint_of(swapped, 0), whole) << other;
  }
  const auto nudged = values.clone();
  nudged[99'999].copy_(values[99'999].nextafter(values.max()));
  EXPECT_NE(detail::fingerprint_of(nudged, 0), whole);
}

}  // namespace
}  // namespace tandem::test
