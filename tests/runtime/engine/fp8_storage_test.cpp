// Weights that an engine holds in FP8.
#include <torch/utils.h>

#include <cmath>
#include <limits>
#include <map>

#include "engine/fp8_weight.h"
#include "engine/hooks.h"
#include "engine/unit.h"
#include "runtime/nn/fp8.h"
#include "tandem/collectives.h"
#include "tandem/fp8.h"
#include "tandem/freeze.h"
#include "tandem/nn.h"
#include "tandem/optim.h"
#include "tandem/verify.h"

namespace tandem::test {
namespace {

using Fp8Storage = Fp8Test;

// With two or three ranks, shards end inside matrices, and some ranks have nothing of one.
constexpr std::int64_t kFp8Width = 48;
constexpr std::int64_t kFp8Elements = (16 + 64 + 80) * kFp8Width;

// "first" and "second" are joined, though they are registered apart and the other way round. Each
// call leaves the bytes and scales that it saw in `seen`.
Layer fp8_layer(const std::shared_ptr<Tensors>& seen = {}) {
  auto layer = make_layer([seen](LayerImpl& self, const Tensors& in) {
    if (seen) {
      seen->clear();
      for (const auto& group : {Tensors{self["first"], self["second"]}, Tensors{self["out"]}}) {
        const auto [values, scale] = detail::fp8_weight(group);
        seen->insert(seen->end(), {values.view(torch::kByte).clone(), scale.clone()});
      }
    }
    const auto inner = nn::joined_linear(in[0], {{self["first"]}, {self["second"]}});
    return Tensors{in[0] + nn::linear(inner.tanh(), self["out"]) * self["gain"]};
  });
  layer->add("second", {64, kFp8Width});
  layer->add("out", {kFp8Width, 80});
  layer->add("gain", {kFp8Width});
  layer->add("first", {16, kFp8Width});
  allow_fp8({(*layer)["first"], (*layer)["second"]});
  allow_fp8({(*layer)["out"]});
  return layer;
}

EngineOptions with_fp8(EngineOptions options = {}) {
  options.compute_dtype = torch::kBFloat16;
  options.fp8 = true;
  options.fp8_min_width = 0;
  return options;
}

std::vector<EngineOptions> ways_to_hold_fp8() {
  return {with_fp8(),
          with_fp8({.register_buffers = true}),
          with_fp8({.shard_size = 1}),
          with_fp8({.offload = Offload::kOptimizer, .offload_chunk = 1024}),
          with_fp8({.state_dtype = torch::kBFloat16}),
          with_fp8({.offload = Offload::kOptimizer, .state_dtype = torch::kBFloat16})};
}

Tensor fp8_loss(const Net& net, at::Device device) {
  return score(net.through(torch::randn({5, kFp8Width}).to(device, torch::kBFloat16)));
}

// Three of those layers, of which the second is watched.
struct Fp8Run {
  explicit Fp8Run(const EngineOptions& options, bool frozen = false) : engine(world(), options) {
    net = std::make_shared<Net>(&engine, false, torch::kBFloat16);
    for (int i = 0; i < 3; ++i) {
      const auto layer = fp8_layer(i == 1 && options.fp8 ? seen : nullptr);
      for (const auto& parameter : layer->parameters()) {
        if (frozen && parameter.dim() == 2) freeze(parameter);
      }
      net->push(layer);
    }
    engine.attach(*net);
    optimizer = std::make_shared<AdamW>(engine.parameters(), AdamWOptions{.lr = 0.05});
  }

  StepStats step(int micro_batches = 1) {
    for (int i = 0; i < micro_batches; ++i) engine.backward(fp8_loss(*net, engine.device()));
    return engine.step(*optimizer);
  }
  void evaluate() const {
    const torch::NoGradGuard no_grad;
    fp8_loss(*net, engine.device());
  }
  void edit(const std::function<void(LayerImpl&)>& function) {
    engine.edit(net->layer(1), [&] { function(net->layer(1)); });
  }

  Engine engine;
  std::shared_ptr<Tensors> seen = std::make_shared<Tensors>();
  std::shared_ptr<Net> net;
  Optimizer optimizer;
};

void expect_plain_rounding(Fp8Run& run) {
  run.evaluate();
  Tensors wholes;
  run.edit([&](LayerImpl& layer) {
    wholes = {torch::cat({layer["first"], layer["second"]}), layer["out"].clone()};
  });
  for (std::size_t i = 0; i < wholes.size(); ++i) {
    const auto weight = wholes[i].cpu().to(torch::kBFloat16).to(torch::kFloat);
    const auto amax = weight.abs().max();
    const auto scaled = (weight * (torch::full({}, 448.F) / amax)).clamp(-448, 448);
    EXPECT_TRUE(run.seen->at(2 * i).cpu().equal(scaled.to(at::kFloat8_e4m3fn).view(torch::kByte)));
    EXPECT_FLOAT_EQ(run.seen->at((2 * i) + 1).item<float>(), amax.item<float>() / 448);
  }
}

TEST_F(Fp8Storage, HoldsThePlainRoundingOfTheWholeMatrixAfterEveryChange) {
  int number = 0;
  for (const auto& options : ways_to_hold_fp8()) {
    SCOPED_TRACE(number++);
    Fp8Run run(options);
    const Watch watch(run.engine);
    expect_plain_rounding(run);
    const auto first = *run.seen;
    EXPECT_FALSE(run.step(2).skipped());
    expect_plain_rounding(run);
    EXPECT_FALSE(run.seen->front().equal(first.front()));
    run.edit([](LayerImpl& layer) { layer["second"][63][47].fill_(-9); });
    expect_plain_rounding(run);
    run.engine.edit_slices([&] {
      for (const auto& slice : run.engine.parameters()) slice.mul_(0.3);
    });
    expect_plain_rounding(run);
  }
}

TEST_F(Fp8Storage, CastsOnceInAStepOfSeveralMicroBatches) {
  using OperationKind = detail::Operation::Kind;
  Fp8Run run(with_fp8());
  Watch watch(run.engine);
  std::map<OperationKind, int> counts;
  watch.before = [&](const detail::Operation& operation) { ++counts[operation.kind]; };
  for (int step = 0; step < 2; ++step) run.step(3);
  EXPECT_EQ(counts[OperationKind::kFindMaxima], 2);
  EXPECT_EQ(counts[OperationKind::kQuantize], 2);
  EXPECT_EQ(counts[OperationKind::kCast], 0);
}

TEST_F(Fp8Storage, GathersOneByteForAWeight) {
  const auto plain = Fp8Run({.compute_dtype = torch::kBFloat16}).engine.memory();
  const auto fp8 = Fp8Run(with_fp8()).engine.memory();
  const auto offloaded = Fp8Run(with_fp8({.offload = Offload::kOptimizer})).engine.memory();
  const std::int64_t ranks = world().size();
  constexpr std::int64_t kGainBytes = 128;  // on each rank, with padding
  EXPECT_EQ(plain.compute_shards, 0);
  EXPECT_EQ(fp8.compute_shards, 3 * ((kFp8Elements / ranks) + kGainBytes));
  EXPECT_EQ(offloaded.compute_shards, fp8.compute_shards + (3 * 2 * kFp8Elements / ranks));
  // Two weight buffers, and two for gradients in fp32. One rank computes with its compute shards.
  const auto weight_bytes = kFp8Elements + (kGainBytes * ranks);
  const auto gradient_bytes = 4 * (kFp8Elements + (64 * ranks));
  EXPECT_EQ(fp8.buffers, ranks == 1 ? 0 : 2 * (weight_bytes + gradient_bytes));
  EXPECT_LT(fp8.buffers, plain.buffers);
}

TEST_F(Fp8Storage, AValueThatIsNotFiniteOnOneRankSpoilsTheScaleOnAll) {
  constexpr auto kNan = std::numeric_limits<float>::quiet_NaN();
  Fp8Run run(with_fp8());
  for (const float value : {kNan, -kNan, -std::numeric_limits<float>::infinity()}) {
    run.edit([&](LayerImpl& layer) { layer["second"][63][47].fill_(value); });
    EXPECT_TRUE(run.step().skipped());
    EXPECT_FALSE(std::isfinite(run.seen->at(1).item<float>()));
    EXPECT_TRUE(std::isfinite(run.seen->at(3).item<float>()));
  }
  run.edit([](LayerImpl& layer) { layer["second"][63][47].fill_(0); });
  EXPECT_FALSE(run.step().skipped());
}

TEST_F(Fp8Storage, AMatrixOfZerosStaysZeroAndThenTrains) {
  Fp8Run run(with_fp8());
  run.edit([](LayerImpl& layer) { layer["out"].zero_(); });
  EXPECT_FALSE(run.step().skipped());
  EXPECT_FALSE(run.seen->at(2).any().item<bool>());
  expect_plain_rounding(run);
  EXPECT_TRUE(run.seen->at(2).any().item<bool>());
}

TEST_F(Fp8Storage, HoldsFrozenMatricesInFp8AndCastsThemOnlyWhenTheyAreEdited) {
  for (const auto& options : ways_to_hold_fp8()) {
    Fp8Run run(options, true);
    const Watch watch(run.engine);
    expect_plain_rounding(run);
    const auto first = *run.seen;
    // A cast in a step would find this, and change the scale.
    const auto source = detail::owner_of(run.net->layer(1)["out"])->frozen().fp8_source();
    const auto kept = source.clone();
    source.fill_(100);
    EXPECT_FALSE(run.step(2).skipped());
    run.evaluate();
    EXPECT_TRUE(identical(*run.seen, first));
    source.copy_(kept);

    run.edit([](LayerImpl& layer) { layer["second"][63][47].fill_(-9); });
    expect_plain_rounding(run);
    EXPECT_FLOAT_EQ(run.seen->at(1).item<float>(), 9.F / 448);
    const auto part = 3 * kFp8Elements / (options.shard_size == 1 ? 1 : world().size());
    EXPECT_EQ(run.engine.memory().frozen, 2 * part);
    EXPECT_EQ(run.engine.memory().compute_shards, part + (std::int64_t{3} * 128));  // and the gains
  }
}

TEST_F(Fp8Storage, VerifyFindsAGradientThatIsATenthOff) {
  const auto build = [](Engine& engine) {
    auto net = std::make_shared<Net>(&engine, false, torch::kBFloat16);
    for (int i = 0; i < 2; ++i) net->push(fp8_layer());
    return net;
  };
  for (const double factor : {1.0, 1.1}) {
    int calls = 0;
    const auto loss = [&](const auto& net) {
      return fp8_loss(*net, device(world())) * (calls++ == 0 ? factor : 1);
    };
    const auto report = verify(world(), build, loss, {.engine = with_fp8()});
    EXPECT_EQ(report.ok, factor == 1) << report.message;
    EXPECT_THAT(report.message, testing::HasSubstr("FP8 off"));
  }
}

TEST_F(Fp8Storage, RefusesAnyOtherUseOfTheValues) {
  for (const bool forbids : {false, true}) {
    Engine engine(world(), with_fp8());
    const auto net = std::make_shared<Net>(&engine, false, torch::kBFloat16);
    const auto layer = make_layer([](LayerImpl& self, const Tensors& in) {
      return Tensors{torch::linear(in[0], self["weight"])};
    });
    allow_fp8({layer->add("weight", {kFp8Width, kFp8Width})});
    if (forbids) forbid_fp8(*layer);
    net->push(layer);
    engine.attach(*net);
    const auto weight = net->layer(0)["weight"];
    if (forbids) {
      EXPECT_NO_THROW(fp8_loss(*net, engine.device()));
      continue;
    }
    EXPECT_TRUE(refuses([&] { detail::fp8_weight({weight}); }, {"layer0", "are not here"}));
    EXPECT_TRUE(refuses([&] { forbid_fp8(weight); }, {"sharded already"}));
    EXPECT_TRUE(refuses<c10::Error>([&] { weight.sum(); }, {"layer0", "FP8", "engine.edit"}));
    EXPECT_TRUE(refuses<std::exception>([&] { fp8_loss(*net, engine.device()); },
                                        {"layer0", "FP8", "forbid_fp8"}));
  }
}

TEST_F(Fp8Storage, CountsTheMatricesThatStayInBf16) {
  for (const bool fp8 : {false, true}) {
    Engine engine(world(), {.compute_dtype = torch::kBFloat16, .fp8 = fp8, .fp8_min_width = 32});
    const auto net = std::make_shared<Net>(&engine, false, torch::kBFloat16);
    allow_fp8({net->add("in_root", {64, 64})});
    const auto layer = make_layer({});
    // Each of these two is too small on its own.
    allow_fp8({layer->add("a", {16, 32}), layer->add("b", {16, 32})});
    allow_fp8({layer->add("left", {16, 32}), layer->add("taken", {16, 32})});
    allow_fp8({(*layer)["taken"]});
    allow_fp8({layer->add("odd", {64, 72})});
    allow_fp8({layer->add("frozen", {32, 32})});
    freeze((*layer)["frozen"]);
    layer->add("unmarked", {64, 64});
    net->push(layer);
    engine.attach(*net);

    const auto [in_fp8, too_small, misshapen] = engine.fp8_layers();
    EXPECT_EQ(in_fp8, fp8 ? 3 : 0);
    EXPECT_EQ(too_small, fp8 ? 2 : 0);
    EXPECT_EQ(misshapen, fp8 ? 1 : 0);
    const auto is_held = [&](const char* name) { return detail::is_held_in_fp8((*net)[name]); };
    EXPECT_EQ(is_held("layer0.b"), fp8);
    EXPECT_EQ(is_held("layer0.frozen"), fp8);
    for (const auto* name : {"in_root", "layer0.left", "layer0.odd", "layer0.unmarked"})
      EXPECT_FALSE(is_held(name)) << name;
    engine.edit(*net, [&] { EXPECT_FALSE(is_held("layer0.b")); });
  }
}

TEST_F(Fp8Storage, RefusesBadMarks) {
  const auto matrix = torch::ones({16, 16});
  EXPECT_TRUE(refuses([&] { allow_fp8({matrix, Tensor()}); }, {"allow_fp8", "number 2"}));
  EXPECT_TRUE(refuses([&] { allow_fp8({torch::ones({16})}); }, {"shape [16]"}));
  EXPECT_TRUE(refuses([&] { allow_fp8({matrix, torch::ones({16, 32})}); }, {"the same in"}));
  EXPECT_TRUE(refuses([&] { allow_fp8({matrix, matrix}); }, {"twice"}));
  EXPECT_FALSE(allows_fp8(matrix));
}

TEST_F(Fp8Storage, RanksMustMarkAlike) {
  if (world().size() == 1) GTEST_SKIP();
  Engine engine(world(), with_fp8());
  const auto net = std::make_shared<Net>(&engine, false, torch::kBFloat16);
  const auto layer = fp8_layer();
  if (is_last_rank()) allow_fp8({(*layer)["second"]});
  net->push(layer);
  EXPECT_TRUE(refuses([&] { engine.attach(*net); }, {"held in FP8"}));
}

}  // namespace
}  // namespace tandem::test
