#include <gtest/gtest-spi.h>
#include <torch/utils.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>

#include "kernels/table.h"
#include "support/twins.h"
#include "tandem/collectives.h"
#include "tandem/freeze.h"
#include "tandem/optim.h"
#include "world_state.h"

namespace tandem::test {
namespace {

class Dice {
 public:
  explicit Dice(std::uint64_t seed) : random_(seed) {}
  int below(int limit) { return static_cast<int>(random_() % limit); }
  bool one_in(int count) { return below(count) == 0; }

 private:
  std::mt19937_64 random_;
};

// A residual layer of random width, with a second output, an optional branch, and perhaps dropout.
Layer random_layer(Dice& dice) {
  if (dice.one_in(8)) {
    return make_layer(
        [](LayerImpl&, const Tensors& in) { return Tensors{in[0].sin(), in[0].square().sum()}; });
  }
  const double dropout = dice.one_in(3) ? 0.3 : 0;
  auto layer = make_layer([dropout](LayerImpl& self, const Tensors& in) {
    const auto hidden =
        torch::dropout(torch::linear(in[0], self["up"], self["bias"]).tanh(), dropout, true);
    const auto y = in[0] + (hidden.mm(self["down"]) / 3);
    return Tensors{in[1].item<bool>() ? y + (y.sin() * self["branch"]) : y, score(hidden)};
  });
  const int hidden = 2 + dice.below(30);
  layer->add("up", {hidden, kWidth});
  layer->add("bias", {hidden});
  layer->add("branch", {kWidth});
  const auto down = dice.one_in(5) ? (*layer)["up"] : torch::randn({hidden, kWidth}) * 0.3;
  layer->register_parameter("down", down);
  return layer;
}

void freeze_at_random(Net& net, Dice dice) {
  for (int i = 0; i < net.size(); ++i) {
    const int mode = dice.below(5);
    for (const auto& parameter : net.layer(i).parameters()) {
      const bool trains = mode > 1 || (mode == 1 && dice.one_in(2));
      parameter.set_requires_grad(trains && !is_frozen(parameter));
    }
  }
  net["entry"].set_requires_grad(dice.one_in(2) && !is_frozen(net["entry"]));
}

// None, some or all of a layer's parameters.
void freeze_for_good(const LayerImpl& layer, Dice& dice) {
  const int mode = dice.below(3);
  for (const auto& parameter : layer.parameters()) {
    if (mode == 2 || (mode == 1 && dice.one_in(2))) freeze(parameter);
  }
}

// `shared` decides what all ranks must do alike, and `own` the rest.
Tensor random_loss(Net& net, Dice& shared, Dice& own) {
  std::vector<int> order(shared.one_in(2) ? net.size() : 1 + shared.below(net.size() + 2));
  std::iota(order.begin(), order.end(), 0);
  if (std::ssize(order) != net.size())
    std::ranges::generate(order, [&] { return shared.below(net.size()); });

  Tensors states = {net.input(1 + own.below(5)).mm(net["entry"])};
  Tensors losses;
  for (const int index : order) {
    // Whether a call has a gate must not depend on the rank, as it would if only its branch
    // trained.
    const auto parameters = net.layer(index).named_parameters();
    const bool free_choice = parameters.contains("up") && parameters["up"].requires_grad();
    const auto out =
        net.call(index, {states.back(), torch::tensor((free_choice ? own : shared).one_in(2))});
    if (shared.one_in(4)) losses.push_back(out[1]);
    if (shared.one_in(6)) continue;  // thrown away, or used for its second output alone
    states.push_back(
        shared.one_in(4) ? out[0] + states[shared.below(static_cast<int>(states.size()))] : out[0]);
  }
  losses.push_back(score(states.back().mm(net["exit"])));
  return torch::stack(losses).sum();
}

void random_pass(const Pass& pass, std::uint64_t seed) {
  Dice shared(seed + (100 * pass.step) + pass.micro);
  Dice own(shared.below(1 << 30) + pass.rank);
  Tensors losses;
  for (int count = shared.one_in(3) ? 2 : 1; count > 0; --count)
    losses.push_back(random_loss(pass.net, shared, own));
  if (shared.one_in(4)) {
    const torch::NoGradGuard evaluation;
    random_loss(pass.net, shared, own);
  }
  if (shared.one_in(2)) losses = {torch::stack(losses).sum()};
  if (shared.one_in(2)) std::ranges::reverse(losses);
  for (const auto& loss : losses) pass.backward(loss, 1 + own.below(9));
}

void build_at_random(Net& net, std::uint64_t seed) {
  Dice dice(seed + 1);
  Dice frost(~(seed + 1));
  const bool freezes = frost.one_in(2);
  net.add("entry", {kWidth, kWidth});
  if (freezes) freeze_for_good(net, frost);
  net.add("exit", {kWidth, 1 + dice.below(9)});
  for (int count = 1 + dice.below(7); count > 0; --count) {
    const auto layer = random_layer(dice);
    if (freezes) freeze_for_good(*layer, frost);
    net.push(layer, dice.one_in(2));
  }
}

void offload_at_random(EngineOptions& options, Dice& dice) {
  options.offload = Offload::kOptimizer;
  options.offload_chunk = std::int64_t{64} * (1 + dice.below(6));
}

void delay_transfers(Watch& watch, std::uint64_t seed) {
  watch.before =
      [&watch, delays = Dice(seed + world().rank())](const detail::Operation& operation) mutable {
        if (operation.lane != detail::Lane::kCompute && delays.one_in(8))
          watch.pause(operation.lane, delays.below(600));
      };
}

std::uint64_t seed_of_case(int number) {
  return 1000 * (static_cast<std::uint64_t>(number) * 8 + world().size());
}

void run_case(std::uint64_t seed) {
  Dice dice(seed);
  TwinOptions options{.engine = {.max_grad_norm = dice.one_in(2) ? 1.0 : 0.0}};
  Dice choices(~seed);
  options.engine.weight_buffers += choices.below(2) * choices.below(6);
  options.engine.overlap = !choices.one_in(8);
  options.engine.share_buffers = !choices.one_in(3);
  if (const int size = 1 + choices.below(3); world().size() % size == 0)
    options.engine.shard_size = size;
  if (choices.one_in(6)) options.engine.memory_budget = 1 << 30;
  if (choices.one_in(6)) {
    // This reference does not round. An exact one needs a plain stack, and is in sharding_test.cpp.
    // Each term is off by at most 2^-8, and their sum may cancel to a quarter of their sizes.
    options.engine.reduce_dtype = torch::kBFloat16;
    options.tolerance = 0x1p-6;
  }
  if (choices.one_in(4)) offload_at_random(options.engine, choices);
  Twins twins([&](Net& net) { build_at_random(net, seed); }, options);
  delay_transfers(*twins.watch, seed);
  for (int step = 0; step < 3; ++step) {
    if (dice.one_in(2)) twins.both([&](Net& net) { freeze_at_random(net, Dice(seed + 2 + step)); });
    for (int micro = 1 + dice.below(3); micro > 0; --micro) {
      twins.accumulate([&](const Pass& pass) { random_pass(pass, seed); });
    }
    twins.step(!dice.one_in(3));
  }
}

TEST(Property, RandomModelsMatchTheReference) {
  for (int number = 0; number < case_count(100); ++number) {
    SCOPED_TRACE("case " + std::to_string(number));
    run_case(seed_of_case(number));
  }
}

// Every weight of each step, and what the steps reported. One step is skipped. The slices are
// edited after one, and a unit after the next.
Tensors train_at_random(std::uint64_t seed, const EngineOptions& options) {
  Engine engine(world(), options);
  torch::manual_seed(1);
  Net net(&engine, false, options.compute_dtype);
  build_at_random(net, seed);
  engine.attach(net);
  Watch watch(engine);
  delay_transfers(watch, seed);
  Dice dice(seed);
  // Every other slice has one tensor of state in place of two.
  std::array<Tensors, 2> halves;
  int count = 0;
  for (const auto& slice : engine.parameters()) halves.at(count++ % 2).push_back(slice);
  AdamW adam(halves[0], {.lr = 0.01});
  SGD sgd(halves[1], {.lr = 0.001, .momentum = 0.9});

  Tensors results;
  const int skipped = dice.below(4);
  const int edited = dice.below(4);
  for (int step = 0; step < 4; ++step) {
    if (dice.one_in(2)) freeze_at_random(net, Dice(seed + 2 + step));
    const auto backward = [&](const Tensor& loss, double weight) {
      engine.backward(step == skipped && is_last_rank() ? loss * INFINITY : loss, weight);
    };
    for (int micro = dice.below(3); micro >= 0; --micro) {
      torch::manual_seed((1000 * ((10 * step) + micro)) + world().rank());
      random_pass({net, world().rank(), step, micro, backward}, seed);
    }
    if (dice.one_in(2)) engine.finish_gradients();
    const auto stats = engine.step({&adam, &sgd});
    EXPECT_EQ(stats.skipped(), step == skipped);
    if (!stats.skipped())
      results.push_back(torch::tensor({stats.loss(), stats.grad_norm()}, torch::kDouble));
    for (const auto& slice : engine.parameters())
      results.push_back(slice.detach().to(torch::kCPU, torch::kFloat, false, true));
    if (step == edited + 1) {
      engine.edit(net.layer(dice.below(net.size())),
                  [](const std::string&, Tensor& whole) { whole.neg_(); });
    }
    if (step != edited) continue;
    engine.edit_slices([&] {
      for (const auto& slice : engine.parameters()) slice.mul_(0.5);
    });
  }
  return results;
}

// Whether all ranks that hold the same slices hold the same bits.
bool is_same_on_replicas(const Tensors& results, int shard_size) {
  const auto own = torch::cat(results);
  const auto all = world().state()->host().all_gather(
      "comparing replicas", {static_cast<const char*>(own.const_data_ptr()), own.nbytes()});
  return shard_size == 0 || all[world().rank()] == all[world().rank() % shard_size];
}

TEST(Property, WhereTheStateIsAndHowItTravelsChangesNoBit) {
  for (int number = 0; number < case_count(100) / 4; ++number) {
    SCOPED_TRACE("case " + std::to_string(number));
    const auto seed = seed_of_case(number);
    Dice dice(~seed);
    EngineOptions plain{.max_grad_norm = dice.one_in(2) ? 1.0 : 0.0};
    if (dice.one_in(2)) plain.compute_dtype = torch::kBFloat16;
    if (dice.one_in(2)) plain.state_dtype = torch::kBFloat16;
    if (dice.one_in(4)) plain.reduce_dtype = torch::kBFloat16;
    if (const int size = 1 + dice.below(3); world().size() % size == 0) plain.shard_size = size;
    plain.share_buffers = !dice.one_in(3);
    plain.register_buffers = dice.one_in(4);

    auto other = plain;
    if (!dice.one_in(4)) offload_at_random(other, dice);
    // No matrix here allows FP8, so this only makes the gathers start from compute shards.
    other.fp8 = plain.compute_dtype == torch::kBFloat16 && dice.one_in(2) &&
                detail::kernels::has_fp8(device(world()));
    other.weight_buffers += dice.below(2) * dice.below(6);
    other.overlap = !dice.one_in(4);
    const auto expected = train_at_random(seed, plain);
    EXPECT_TRUE(identical(train_at_random(seed, other), expected));
    EXPECT_TRUE(is_same_on_replicas(expected, plain.shard_size));
  }
}

/// Whether a twin test that runs `action` would fail, on some rank, with these words.
bool fails_with(const std::string& words, const std::function<void()>& action) {
  testing::TestPartResultArray results;
  {
    const testing::ScopedFakeTestPartResultReporter reporter(&results);
    action();
  }
  const auto count = torch::zeros({1});
  for (int i = 0; i < results.size(); ++i) {
    if (std::string(results.GetTestPartResult(i).message()).find(words) != std::string::npos)
      count.add_(1);
  }
  all_reduce(world(), count);
  return count.item<float>() > 0;
}

// On the last rank alone, and only in the second step.
void train_with_wrong_gradient(double factor, bool compare_gradients) {
  Twins twins(with_head);
  twins.train(through_head, 1);
  (*twins.sharded)["head"].register_hook(
      [=](const Tensor& gradient) { return is_last_rank() ? gradient * factor : gradient; });
  twins.accumulate(through_head);
  twins.step(compare_gradients);
}

TEST(Reference, CatchesAGradientThatIsOffByOneRoundingOfTf32) {
  const auto* words = "the gradient of head";
  EXPECT_TRUE(fails_with(words, [] { train_with_wrong_gradient(1 + 0x1p-11, true); }));
  EXPECT_FALSE(fails_with("", [] { train_with_wrong_gradient(1 + 0x1p-22, true); }));
}

TEST(Reference, CatchesAWrongGradientThroughItsUpdate) {
  EXPECT_TRUE(fails_with("the weights of head", [] { train_with_wrong_gradient(1.05, false); }));
}

TEST(Reference, CatchesAWrongUpdateOfRightGradients) {
  EXPECT_TRUE(fails_with("the weights of layer0", [] {
    Twins twins;
    twins.train(straight_through, 1);
    twins.optimizer->param_groups()[0].options().set_lr(0.0101);
    twins.train(straight_through, 1);
  }));
}

// Each update here differs by under 1e-6 of the weights, as if it had been rounded otherwise.
TEST(Reference, CarriesNoDifferenceIntoTheNextStep) {
  Twins twins;
  twins.optimizer->param_groups()[0].options().set_lr(0.01 * (1 + 2e-5));
  twins.train(straight_through, 24);
  for (const auto& [name, shape, begin, end, slice] : twins.engine.named_parameters())
    EXPECT_TRUE((*twins.plain)[name].flatten().slice(0, begin, end).equal(slice)) << name;
}

}  // namespace
}  // namespace tandem::test
