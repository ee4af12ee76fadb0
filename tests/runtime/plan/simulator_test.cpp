#include "cost/simulator.h"

#include <gmock/gmock.h>

#include <limits>

#include "cost/memory.h"

namespace tandem::test {
namespace {

using detail::cost::Cluster;
using detail::cost::Job;
using detail::cost::Purpose;
using detail::cost::Route;
using detail::cost::simulate_step;

constexpr int kUnits = 10;
constexpr std::int64_t kElements = 1024;
constexpr double kUnitBytes = 4 * kElements;

/// A stack with an empty root. A unit takes 1 s forward and 2 s backward, and saves 1000 bytes, or
/// 100 if it is recomputed.
detail::cost::Workload stack(double launches = 0) {
  const auto pass = [&](double flops, double rise, double change) {
    return detail::cost::Pass{{.flops = flops, .launches = launches}, {rise}, {change}};
  };
  detail::cost::Workload workload;
  for (int unit = 0; unit < kUnits; ++unit) {
    workload.units.push_back({.counts = {kElements}});
    workload.calls.push_back({.unit = unit,
                              .training = {pass(1, 1000, 1000), pass(2, 0, -1000)},
                              .recomputed = {pass(1, 1000, 100), pass(3, 900, -100)}});
  }
  return workload;
}

/// Two ranks gather or reduce a unit in `seconds`.
Cluster linked(double seconds) {
  return {.flops = 1,
          .memory_bandwidth = std::numeric_limits<double>::infinity(),
          .ranks_per_node = 1,
          .intra_bandwidth = 1,
          .inter_bandwidth = kUnitBytes / 2 / seconds};
}

constexpr Job kPair{.ranks = 2, .shard_size = 2};

TEST(Simulator, AFastLinkExposesOnlyTheFirstGatherAndTheLastReduction) {
  const auto step = simulate_step(stack(), kPair, linked(0.5));
  EXPECT_DOUBLE_EQ(step.compute_seconds, 3 * kUnits);
  EXPECT_DOUBLE_EQ(step.communication_seconds, 0.5 * ((3 * kUnits) - 2));
  EXPECT_DOUBLE_EQ(step.exposed_seconds(), 2 * 0.5);
}

TEST(Simulator, ASlowLinkSetsThePace) {
  const auto step = simulate_step(stack(), kPair, linked(100));
  EXPECT_GE(step.seconds, step.communication_seconds);
  EXPECT_LT(step.seconds, step.communication_seconds + 10);
}

TEST(Simulator, WithoutOverlapTheLanesAddUp) {
  Job job = kPair;
  job.overlaps = false;
  const auto step = simulate_step(stack(), job, linked(0.5));
  EXPECT_DOUBLE_EQ(step.seconds, step.compute_seconds + step.communication_seconds);
}

TEST(Simulator, TrafficFollowsTheShardingChoices) {
  const auto units_sent = [](const Job& job) {
    const auto step = simulate_step(stack(), job, linked(1));
    const double unit = kUnitBytes / 2;
    return std::vector{step.gathered / unit, step.reduced / unit, step.summed / unit};
  };
  using testing::ElementsAre;
  EXPECT_THAT(units_sent(kPair), ElementsAre(18, 10, 0));
  EXPECT_THAT(units_sent({.ranks = 2, .shard_size = 2, .width = 2}), ElementsAre(9, 10, 0));
  EXPECT_THAT(units_sent({.ranks = 2, .shard_size = 2, .reduces_in_bf16 = true}),
              ElementsAre(18, 5, 0));
  EXPECT_THAT(
      units_sent({.ranks = 2, .shard_size = 2, .weight_buffers = kUnits, .micro_batches = 3}),
      ElementsAre(10, 30, 0));
  EXPECT_THAT(units_sent({.ranks = 4, .shard_size = 2, .micro_batches = 2}),
              ElementsAre(34, 20, 10));
  EXPECT_THAT(units_sent({.ranks = 2, .shard_size = 1}), ElementsAre(0, 0, 20));
}

TEST(Simulator, ManyMicroBatchesAndAShortOneAreChargedInFull) {
  Job job = kPair;
  job.micro_batches = 1e6 + 0.5;
  job.recompute = 4;
  const auto step = simulate_step(stack(), job, linked(0.25));
  EXPECT_DOUBLE_EQ(step.compute_seconds, job.micro_batches * ((3 * kUnits) + 4));
  EXPECT_DOUBLE_EQ(step.reduced, (1e6 + 1) * kUnits * kUnitBytes / 2);
}

TEST(Simulator, TheHostsLaunchesCostOnlyWhenTheDeviceHasToWaitForThem) {
  const auto seconds = [](double launch_seconds, double gap_seconds) {
    Cluster cluster = linked(1);
    cluster.launch_seconds = launch_seconds;
    cluster.gap_seconds = gap_seconds;
    return simulate_step(stack(1000), {}, cluster).seconds;
  };
  const double launches = 2 * kUnits * 1000;  // and a few for the update
  EXPECT_DOUBLE_EQ(seconds(1e-4, 0), 3 * kUnits);
  EXPECT_NEAR(seconds(1, 0), launches, 100);
  EXPECT_NEAR(seconds(0, 1e-3), (3 * kUnits) + (1e-3 * launches), 0.1);
}

TEST(Simulator, AUnitThatIsCalledTwiceInARowIsGatheredAndReducedOnce) {
  auto workload = stack();
  workload.calls.push_back(workload.calls.back());
  const auto once = simulate_step(stack(), kPair, linked(1));
  const auto twice = simulate_step(workload, kPair, linked(1));
  EXPECT_EQ(twice.sent(), once.sent());
  EXPECT_EQ(twice.flops, once.flops + 3);
}

TEST(Route, ARingLeavesANodeOnceAndDirectMessagesOnceForEachRank) {
  const Cluster nodes{.ranks_per_node = 4, .intra_bandwidth = 100, .inter_bandwidth = 1};
  using Pattern = Route::Pattern;
  EXPECT_DOUBLE_EQ(Route(nodes, 8, 8, 1, Pattern::kRing).seconds(8), 7);
  EXPECT_DOUBLE_EQ(Route(nodes, 8, 8, 1, Pattern::kDirect).seconds(8), 4 * 4);
  // A group inside each node, and the four pairs across them.
  EXPECT_DOUBLE_EQ(Route(nodes, 8, 4, 1, Pattern::kRing).seconds(8), 6 / 100.0);
  EXPECT_DOUBLE_EQ(Route(nodes, 8, 2, 4, Pattern::kRing).seconds(8), 4 * 4);
  // Groups of three straddle the nodes, and two of them the middle one.
  EXPECT_DOUBLE_EQ(Route(nodes, 12, 3, 1, Pattern::kRing).seconds(3), 2 * 2);
}

TEST(Simulator, OneRankMovesOnlyItsCastsAndTheUpdate) {
  Cluster cluster = linked(1);
  cluster.memory_bandwidth = 1;
  const auto moved = [&](int width) {
    const auto step = simulate_step(stack(), {.width = width, .micro_batches = 2}, cluster);
    EXPECT_EQ(step.exposed_seconds(), 0);
    return (step.compute_seconds - step.flops) / kElements;
  };
  // The second micro-batch finds the first unit in the buffer, and each backward the last.
  EXPECT_DOUBLE_EQ(moved(2) - moved(4), (4 + 2) * ((4 * kUnits) - 3));
  EXPECT_DOUBLE_EQ(moved(4), 9 * 4 * kUnits);
}

// Ten chunks of 3 tensors take 1 s each way, and compute takes no time for them.
TEST(Simulator, OffloadedStateGoesBothWaysAtOnceUnlessOverlapIsOff) {
  Cluster cluster = linked(1);
  cluster.host_bandwidth = 3 * kUnitBytes;
  const auto step = simulate_step(stack(), {.offloads = true}, cluster);
  EXPECT_DOUBLE_EQ(step.uploaded, kUnits * 3 * kUnitBytes);
  EXPECT_DOUBLE_EQ(step.offload_seconds, kUnits + 1);
  EXPECT_DOUBLE_EQ(step.seconds, (3 * kUnits) + kUnits + 1);
  EXPECT_EQ(step.exposed_seconds(), 0);
  const auto waited = [&](const Job& job) {
    return simulate_step(stack(), job, cluster).offload_seconds;
  };
  EXPECT_DOUBLE_EQ(waited({.overlaps = false, .offloads = true}), 2 * kUnits);
  EXPECT_DOUBLE_EQ(waited({.offloads = true, .offload_chunk = kElements / 4}), kUnits + 0.25);
  EXPECT_DOUBLE_EQ(waited({.offloads = true, .state_width = 2}), (kUnits + 1) / 2.0);
  EXPECT_NEAR(waited({.micro_batches = 100, .offloads = true}), kUnits + 1, 1e-9);
}

TEST(Simulator, Fp8WeightsAreCastOnceInAStepAndGatheredAsBytes) {
  auto workload = stack();
  for (auto& unit : workload.units) unit.in_fp8 = {0};
  Cluster cluster = linked(1);
  cluster.memory_bandwidth = 1;
  const auto moved = [&](double micro_batches) {
    const auto step =
        simulate_step(workload, {.width = 2, .micro_batches = micro_batches, .fp8 = true}, cluster);
    return (step.compute_seconds - step.flops) / kElements / kUnits;
  };
  EXPECT_DOUBLE_EQ(moved(1), (9 * 4) + 4 + (4 + 1));  // the update, the maxima and the cast
  EXPECT_DOUBLE_EQ(moved(7), moved(1));
  const auto gathered = [&](bool fp8) {
    return simulate_step(workload, {.ranks = 2, .shard_size = 2, .width = 2, .fp8 = fp8}, cluster)
        .gathered;
  };
  EXPECT_DOUBLE_EQ(gathered(true), gathered(false) / 2);
}

TEST(Simulator, RecomputationPassesOverUnitsThatAreNeverRecomputed) {
  auto workload = stack();
  workload.units.front().is_recomputable = workload.units.back().is_recomputable = false;
  workload.calls.front().recomputed.backward.work.flops = 1000;
  const auto more_flops = [&](int recompute) {
    return simulate_step(workload, {.recompute = recompute}, linked(1)).flops - (3 * kUnits);
  };
  EXPECT_EQ(more_flops(1), 1);
  EXPECT_EQ(more_flops(kUnits), kUnits - 2);
}

// Each forward has an all-to-all of 0.25 s, after `opening` seconds of compute.
detail::cost::Workload stack_with_all_to_alls(double opening) {
  auto workload = stack();
  for (auto& call : workload.calls) {
    call.training.forward.work.in_context = {1, kUnitBytes / 2};
    call.training.forward.opening.flops = opening;
  }
  return workload;
}

TEST(Simulator, AnAllToAllIsExposedAndWaitsForTheGatherThatWasQueuedBeforeIt) {
  Job job = kPair;
  job.context_size = 2;
  const auto exposed = [&](double opening) {
    const auto step = simulate_step(stack_with_all_to_alls(opening), job, linked(0.5));
    EXPECT_DOUBLE_EQ(step.all_to_all_seconds, 0.25 * kUnits);
    EXPECT_DOUBLE_EQ(step.compute_seconds, 3 * kUnits);
    return step.exposed_seconds() - simulate_step(stack(), kPair, linked(0.5)).exposed_seconds();
  };
  EXPECT_DOUBLE_EQ(exposed(0.75), 0.25 * kUnits);
  // The last unit has none to prefetch.
  EXPECT_DOUBLE_EQ(exposed(0.125), (0.25 * kUnits) + (0.375 * (kUnits - 1)));
}

TEST(Simulator, AfterAWaitForTheDeviceTheHostsLeadIsGone) {
  Cluster cluster = linked(1);
  cluster.launch_seconds = 1e-3;
  auto workload = stack();
  auto& last = workload.calls.back().training.forward.work;
  last.launches = 3000;
  EXPECT_NEAR(simulate_step(workload, {}, cluster).seconds, 3 * kUnits, 1e-9);
  last.host_waits = 1;
  EXPECT_NEAR(simulate_step(workload, {}, cluster).seconds, (3 * kUnits) + 2, 1e-9);
}

detail::cost::Workload stack_of_experts() {
  auto workload = stack();
  for (auto& unit : workload.units) unit = {.counts = {kElements, 4 * kElements}, .experts = {1}};
  return workload;
}

TEST(Simulator, ExpertsTravelOnlyAmongTheRanksThatHaveTheSameOnes) {
  const auto reduced = [](int expert_size) {
    const Job job{.ranks = 4, .shard_size = 4, .expert_size = expert_size};
    return simulate_step(stack_of_experts(), job, linked(1)).reduced / kUnitBytes / kUnits;
  };
  EXPECT_DOUBLE_EQ(reduced(1), 5 * 0.75);
  EXPECT_DOUBLE_EQ(reduced(2), 0.75 + (2 * 0.5));
  EXPECT_DOUBLE_EQ(reduced(4), 0.75);
}

TEST(MemoryPlan, AnExpertSizeShrinksTheBuffersAndLeavesTheShards) {
  const auto plan = [](int expert_size, int width) {
    const Job job{.ranks = 4, .shard_size = 4, .width = width, .expert_size = expert_size};
    return state_memory(stack_of_experts(), job, Purpose::kAdamW);
  };
  EXPECT_EQ(plan(4, 4).weights, plan(1, 4).weights);
  EXPECT_EQ(plan(2, 4).optimizer, plan(1, 4).optimizer);
  EXPECT_EQ(plan(1, 4).buffers, 4 * 5 * kUnitBytes);
  EXPECT_EQ(plan(2, 4).buffers, 4 * 3 * kUnitBytes);
  EXPECT_EQ(plan(4, 4).buffers, 4 * kUnitBytes);
  EXPECT_EQ(plan(4, 2).buffers, (2 + 2) * kUnitBytes);  // a rank's own experts are cast
}

detail::cost::Workload stack_of_matrices() {
  auto workload = stack();
  for (auto& unit : workload.units) unit.matrices[0] = {{8, 8}, 64};
  return workload;
}

TEST(Simulator, MuonsMatricesAreEachOrthogonalisedOnceAndReplicasShareThem) {
  const auto update = [](int ranks) {
    return simulate_step(stack_of_matrices(), {.ranks = ranks, .muon = true}, linked(1e-9))
        .update_seconds;
  };
  const double iteration = (2 * 2 * 8 * 8 * 64) + (2 * 8 * 8 * 8);
  EXPECT_DOUBLE_EQ(update(1), 2 * kUnits * 5 * iteration);
  EXPECT_NEAR(update(4), update(1) / 4, 1e-3);
}

TEST(Simulator, OffloadedMuonMovesAMomentAndAWeightForEachElement) {
  const Job job{.offloads = true, .muon = true};
  EXPECT_DOUBLE_EQ(simulate_step(stack_of_matrices(), job, linked(1)).uploaded,
                   2 * kUnits * kUnitBytes);
  EXPECT_EQ(state_memory(stack_of_matrices(), job, Purpose::kMuon).host, 2 * kUnits * kUnitBytes);
}

TEST(MemoryPlan, WhatACpuRankOffloadsStillTakesItsMemory) {
  Cluster cluster = linked(1);
  const auto plan = sharded_memory(stack(), {.offloads = true}, cluster, Purpose::kAdamW);
  EXPECT_EQ(plan.host, 3 * kUnits * kUnitBytes);
  cluster.memory = plan.total();
  EXPECT_TRUE(plan.fits(cluster));
  cluster.memory_is_hosts = true;
  EXPECT_FALSE(plan.fits(cluster));
}

TEST(MemoryPlan, AGroupOfOneRankHasOnlyBuffersToCastInto) {
  const auto buffers = [](const Job& job) {
    return sharded_memory(stack(), job, linked(1), Purpose::kAdamW).buffers / kUnitBytes;
  };
  EXPECT_EQ(buffers(kPair), 4);
  EXPECT_EQ(buffers({}), 0);
  EXPECT_EQ(buffers({.width = 2}), 0.5);
  EXPECT_EQ(buffers({.weight_buffers = kUnits, .width = 2}), 0.5 * kUnits);
  EXPECT_EQ(buffers({.ranks = 2}), 1);
}

TEST(MemoryPlan, FrozenWeightsHaveNoGradientsOrOptimizerState) {
  auto workload = stack();
  for (int unit = 0; unit < kUnits / 2; ++unit) workload.units[unit].frozen = kElements;
  const auto plan = sharded_memory(workload, kPair, linked(1), Purpose::kAdamW);
  EXPECT_EQ(plan.gradients, plan.weights / 2);
  EXPECT_EQ(plan.optimizer, plan.weights);
}

TEST(MemoryPlan, TheFewestRecomputedUnitsAreFoundOrThereAreNone) {
  Cluster cluster = linked(1);
  const auto plan = sharded_memory(stack(), kPair, cluster, Purpose::kAdamW);
  EXPECT_EQ(plan.activations, kUnits * 1000);
  const auto fewest = [&](double room) {
    cluster.memory = plan.total() - plan.activations + room;
    return fewest_recomputed(stack(), kPair, cluster);
  };
  EXPECT_EQ(fewest(10000), 0);
  EXPECT_EQ(fewest(9999), 1);
  EXPECT_EQ(fewest(7300), 3);
  EXPECT_EQ(fewest(1900), 9);
  EXPECT_EQ(fewest(1899), std::nullopt);
}

}  // namespace
}  // namespace tandem::test
