#include <torch/utils.h>

#include <array>
#include <cmath>
#include <map>
#include <optional>
#include <string>

#include "io/divisors.h"
#include "kernels/table.h"
#include "runtime/engine/random_model.h"
#include "support/plain_muon.h"
#include "tandem/muon.h"
#include "tandem/optim.h"
#include "world_state.h"

namespace tandem::test {
namespace {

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

// Draws the expert size too. A model with `has_matrix` is for Muon.
ModelKind draw_kind(std::uint64_t seed, EngineOptions& options) {
  Dice dice(seed + 600);
  const auto divisor_above_one = [&](int count) {
    const auto divisors = detail::divisors_of(count);
    return count == 1 ? 1 : divisors.at(1 + dice.below(static_cast<int>(divisors.size()) - 1));
  };
  ModelKind kind{.has_experts = dice.one_in(3), .has_matrix = dice.one_in(4)};
  if (kind.has_experts && !dice.one_in(6))
    options.expert_size =
        divisor_above_one(options.shard_size > 0 ? options.shard_size : world().size());
  if (dice.one_in(4)) kind.context_size = divisor_above_one(world().size());
  return kind;
}

// These gradients have low rank, and each iteration magnifies what rounding leaves in the other
// directions by 3.4. After two, one flipped rounding changes an update by at most 12 * 2^-8.
constexpr MuonOptions kPropertyMuon{.lr = 0.01, .ns_steps = 2, .adamw_eps = 0.01};
constexpr double kMuonUpdateTolerance = 12 * 0x1p-8;

std::vector<std::int64_t> rows_for_muon(const NamedParameter& parameter) {
  if (!parameter.name.starts_with("layer") || parameter.shape.size() < 2) return {};
  const auto rows = parameter.shape[parameter.shape.size() - 2];
  if (parameter.name.ends_with("gate_up_proj")) return {rows / 2, rows / 2};
  return {rows};
}

// Counts in `drawn` what the case has.
void run_case(std::uint64_t seed, std::map<std::string, int>& drawn) {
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
  const auto kind = draw_kind(seed, options.engine);
  drawn["experts"] += kind.has_experts ? 1 : 0;
  drawn["expert size"] += options.engine.expert_size > 1 ? 1 : 0;
  drawn["split sequences"] += kind.context_size > 1 ? 1 : 0;
  drawn["Muon"] += kind.has_matrix ? 1 : 0;
  if (kind.has_matrix) {
    options.update_tolerance = kMuonUpdateTolerance;
    options.optimizer = [](const std::vector<NamedParameter>& whole, bool sharded) {
      return sharded ? nullptr : std::make_shared<PlainMuon>(whole, rows_for_muon, kPropertyMuon);
    };
  }
  Twins twins([&](Net& net) { build_at_random(net, seed, kind); }, options);
  if (kind.has_matrix) twins.optimizer = std::make_shared<Muon>(twins.engine, kPropertyMuon);
  delay_transfers(*twins.watch, seed);
  for (int step = 0; step < 3; ++step) {
    if (dice.one_in(2)) twins.both([&](Net& net) { freeze_at_random(net, Dice(seed + 2 + step)); });
    for (int micro = 1 + dice.below(3); micro > 0; --micro) {
      twins.accumulate([&](const Pass& pass) { random_pass(pass, seed, kind); });
    }
    twins.step(!dice.one_in(3));
  }
}

TEST(Property, RandomModelsMatchTheReference) {
  std::map<std::string, int> drawn;
  for (int number = 0; number < case_count(100); ++number) {
    SCOPED_TRACE("case " + std::to_string(number));
    run_case(seed_of_case(number), drawn);
  }
  if (case_count(100) < 25) return;  // too few to be sure of each
  EXPECT_GT(drawn["experts"], 0);
  EXPECT_GT(drawn["Muon"], 0);
  EXPECT_EQ(drawn["expert size"] > 0, world().size() > 1);
  EXPECT_EQ(drawn["split sequences"] > 0, world().size() > 1);
}

// Every weight of each step, and what the steps reported. One step is skipped. The slices are
// edited after one, and a unit after the next.
Tensors train_at_random(std::uint64_t seed, const EngineOptions& options, const ModelKind& kind) {
  Engine engine(world(), options);
  torch::manual_seed(1);
  Net net(&engine, false, options.compute_dtype);
  build_at_random(net, seed, kind);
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
  std::optional<Muon> muon;
  if (kind.has_matrix) muon.emplace(engine, kPropertyMuon);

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
      random_pass({net, world().rank(), step, micro, backward}, seed, kind);
    }
    if (dice.one_in(2)) engine.finish_gradients();
    const auto stats = muon ? engine.step(*muon) : engine.step(adam, sgd);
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
    const auto kind = draw_kind(seed, plain);

    auto other = plain;
    if (!dice.one_in(4)) offload_at_random(other, dice);
    // No matrix here allows FP8, so this only makes the gathers start from compute shards.
    other.fp8 = plain.compute_dtype == torch::kBFloat16 && dice.one_in(2) &&
                detail::kernels::has_fp8(device(world()));
    other.weight_buffers += dice.below(2) * dice.below(6);
    other.overlap = !dice.one_in(4);
    const auto expected = train_at_random(seed, plain, kind);
    EXPECT_TRUE(identical(train_at_random(seed, other, kind), expected));
    EXPECT_TRUE(is_same_on_replicas(expected, plain.shard_size));
  }
}

}  // namespace
}  // namespace tandem::test
