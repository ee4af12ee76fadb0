// Muon with the engine's other options and with checkpoints, and what it refuses.
#include <cmath>

#include "device/all_to_all.h"
#include "device/device.h"
#include "engine/engine_state.h"
#include "engine/offloaded_update.h"
#include "io/divisors.h"
#include "runtime/muon/muon_run.h"
#include "support/shared_folder.h"
#include "support/twins.h"
#include "tandem/checkpoints.h"
#include "tandem/collectives.h"

namespace tandem::test {
namespace {

Tensors trained_with(const EngineOptions& options) {
  MuonRun run(options);
  run.train();
  run.train({.unused = {"qkv", "table"}});
  auto all = run.state();
  for (const auto& each : run.weights()) all.push_back(each);
  return all;
}

TEST(MuonWith, OffloadingGivesTheSameBitsWithAnyChunk) {
  for (auto options :
       std::vector<EngineOptions>{{.max_grad_norm = 1},
                                  {.compute_dtype = at::kBFloat16, .state_dtype = at::kBFloat16},
                                  {.expert_size = world().size()}}) {
    const auto expected = trained_with(options);
    options.offload = Offload::kOptimizer;
    for (const std::int64_t chunk : {448, 1 << 24}) {
      options.offload_chunk = chunk;
      EXPECT_TRUE(identical(trained_with(options), expected)) << chunk;
    }
  }
}

TEST(MuonWith, OffloadingMovesEachTensorOnce) {
  MuonRun run({.offload = Offload::kOptimizer, .offload_chunk = 256}, kMuonOptions,
              {{{"matrix", {64, 48}, {64}}, {"bias", {768}}}, {}});
  run.backward();
  run.engine.finish_gradients();
  auto& state = run.engine.state();
  const auto units = state.model().scheduled_units();
  const auto uploaded = [&](detail::UpdatePass pass) {
    const detail::OffloadedUpdate update(
        state.world(), units, detail::work_of({run.optimizer.get()}, state.model(), pass), 256,
        {.pass = pass});
    std::int64_t count = 0;
    for (int chunk = 0; chunk < update.chunks()[0]; ++chunk) {
      const auto buffer = torch::full({update.buffer_bytes() / 4}, NAN, run.engine.device());
      update.upload(0, chunk, buffer.view(at::kByte), detail::compute_stream(state.world()));
      const auto arrived = detail::copy_to_host(state.world(), "an upload", buffer);
      count += arrived.isfinite().sum().item<std::int64_t>();
    }
    return count;
  };
  const auto slices = run.engine.parameters();
  EXPECT_EQ(uploaded(detail::UpdatePass::kAccumulate), slices[0].numel());
  EXPECT_EQ(uploaded(detail::UpdatePass::kUpdate), slices[0].numel() + (3 * slices[1].numel()));
  run.engine.step(*run.optimizer);
}

TEST(MuonWith, HalfPrecisionALossScaleAndABudgetStaysNearTheReference) {
  for (const auto& options : std::vector<EngineOptions>{
           {.compute_dtype = at::kHalf, .initial_loss_scale = 64},
           {.compute_dtype = at::kBFloat16, .reduce_dtype = at::kBFloat16},
           {.overlap = false, .memory_budget = 1 << 30, .deterministic = true}}) {
    MuonRun run(options);
    run.train();
    run.expect_as_reference();
  }
}

TEST(MuonWith, FinishedGradientsGivesTheSameUpdate) {
  MuonRun run({.max_grad_norm = 0.5});
  for (const double size : {4.0, 0.125}) {
    run.backward({.size = size});
    run.engine.finish_gradients();
    run.engine.step(*run.optimizer);
    run.step_reference({.size = size});
  }
  run.expect_as_reference();
}

TEST(MuonWith, ReplicasKeepsThemBitEqual) {
  for (const int shard_size : detail::divisors_of(world().size())) {
    for (const auto dtype : {at::kFloat, at::kBFloat16}) {
      MuonRun run({.max_grad_norm = 1, .shard_size = shard_size, .state_dtype = dtype});
      for (int step = 0; step < 2; ++step) run.step({.size = 0.3 * (1 + step + world().rank())});
      for (const auto& weight : run.weights()) {
        const auto all = all_gather(world(), weight);
        EXPECT_TRUE(all.equal(weight.expand_as(all)));
      }
    }
  }
}

TEST(MuonWith, AdaptersOnFrozenWeightsTrainsThemAsMatrices) {
  Twins twins(
      [](Net& net) {
        for (int i = 0; i < 2; ++i) net.push(adapted_layer());
      },
      {.update_tolerance = 0.05});
  auto whole = twins.engine.named_parameters();
  for (auto& each : whole) each.slice = twins.masters.at(each.name);
  const auto rows = [](const NamedParameter& each) { return std::vector{each.shape[0]}; };
  twins.optimizer = std::make_shared<Muon>(twins.engine, kMuonOptions);
  twins.plain_optimizer = std::make_shared<PlainMuon>(whole, rows, kMuonOptions);
  twins.train();
}

class MuonCheckpoints : public testing::Test {
 protected:
  /// Runs `action` on checkpoints of the run with `optimizer`.
  void with_checkpoints(MuonRun& run, torch::optim::Optimizer& optimizer,
                        const std::function<void(Checkpoints&)>& action) {
    Checkpoints checkpoints(world(), folder.path());
    checkpoints.track("model", run.engine);
    checkpoints.track("optimizer", optimizer);
    checkpoints.track("steps", run.steps);
    action(checkpoints);
  }

  SharedFolder folder;
};

TEST_F(MuonCheckpoints, MoveBetweenShardAndExpertSizes) {
  MuonRun unbroken;
  unbroken.train();
  const auto saved = unbroken.weights();
  with_checkpoints(unbroken, *unbroken.optimizer, [](Checkpoints& each) { each.save(3); });
  unbroken.train();
  const auto expected = unbroken.weights();

  const auto resumed_with = [&](const EngineOptions& options) {
    MuonRun run(options);
    with_checkpoints(run, *run.optimizer, [](Checkpoints& each) { EXPECT_EQ(each.resume(), 3); });
    run.train();
    return run.weights();
  };
  EXPECT_TRUE(identical(resumed_with({}), expected));
  for (const auto& options : std::vector<EngineOptions>{
           {.shard_size = 1}, {.offload = Offload::kOptimizer, .expert_size = world().size()}}) {
    const auto actual = resumed_with(options);
    for (std::size_t i = 0; i < actual.size(); ++i)
      EXPECT_LE(relative_error(actual[i] - saved[i], expected[i] - saved[i]), 0.05) << i;
  }
}

TEST_F(MuonCheckpoints, OfAdamWAreRefused) {
  MuonRun run;
  AdamW adamw(run.engine.parameters());
  run.backward();
  run.engine.step(adamw);
  with_checkpoints(run, adamw, [](Checkpoints& each) { each.save(1); });
  with_checkpoints(run, *run.optimizer, [](Checkpoints& each) {
    EXPECT_TRUE(
        refuses([&] { each.resume(); }, {"was AdamW and is now Muon", "resume with AdamW"}));
  });
}

TEST(MuonRefuses, AModelWithoutMatricesInItsUnits) {
  const MuonModel model = {{{"bias", {8}}, {"base", {8, 8}, {}, MuonParameter::Mark::kFrozen}},
                           {{"head", {8, 8}}}};
  EXPECT_TRUE(refuses([&] { MuonRun({}, {}, model); }, {"no unit has a matrix", "engine.shard"}));
  const Engine engine(world());
  EXPECT_TRUE(refuses([&] { Muon{engine}; }, {"engine.attach"}));
}

TEST(MuonRefuses, OptionsOutOfRange) {
  const MuonRun run;
  const std::pair<MuonOptions, std::string> cases[] = {
      {{.lr = -1}, "lr is -1"},
      {{.weight_decay = NAN}, "weight_decay is nan"},
      {{.momentum = 1}, "momentum is 1"},
      {{.ns_steps = 0}, "ns_steps is 0"},
      {{.eps = 0}, "eps is 0"},
      {{.beta2 = 1}, "beta2 is 1"},
      {{.adamw_eps = -1}, "adamw_eps is -1"},
      {{.round_elements = -1}, "round_elements is -1"}};
  for (const auto& each : cases)
    EXPECT_TRUE(refuses([&] { Muon(run.engine, each.first); }, {"[Muon] " + each.second}));
}

TEST(MuonRefuses, MarksThatDoNotFitOrComeTooLate) {
  const auto weight = torch::zeros({6, 4});
  EXPECT_TRUE(refuses([&] { mark_joined(weight, {3, 2}); }, {"[3, 2]", "add up to 6"}));
  EXPECT_TRUE(refuses([&] { mark_joined(weight, {6, 0}); }, {"positive"}));
  EXPECT_TRUE(refuses([&] { mark_joined(torch::zeros({6}), {3, 3}); }, {"[rows, columns]"}));
  const MuonRun run;
  const auto sharded = (*run.net)["layer0.square"];
  EXPECT_TRUE(refuses([&] { mark_joined(sharded, {12, 12}); }, {"sharded already"}));
  EXPECT_TRUE(refuses([&] { mark_embedding(sharded); }, {"sharded already"}));
}

TEST(MuonRefuses, AVectorAmongItsMatrices) {
  MuonRun run;
  auto& groups = run.optimizer->param_groups();
  groups[0].params().push_back(groups[2].params().back());
  groups[2].params().pop_back();
  run.backward();
  EXPECT_TRUE(refuses([&] { run.engine.step(*run.optimizer); }, {"not of its matrices"}));
}

TEST(MuonRefuses, RanksThatDisagreeOnWhichMatricesHaveGradients) {
  if (world().size() == 1) GTEST_SKIP();
  MuonRun run;
  run.backward();
  run.engine.finish_gradients();
  if (is_last_rank()) run.optimizer->param_groups()[0].params()[0].mutable_grad().reset();
  EXPECT_TRUE(refuses([&] { run.engine.step(*run.optimizer); }, {"Muon with gradients for"}));
}

}  // namespace
}  // namespace tandem::test
