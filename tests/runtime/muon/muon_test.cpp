// What Muon computes, and on which rank.
//
// The reference gets the very same gradients, but an fp32 rounding in the momentum can flip one in
// bf16, which the iterations amplify to about 2% of a matrix's update. The faults that these tests
// look for change it by a third or more.
#include <ATen/record_function.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include <cmath>

#include "io/divisors.h"
#include "runtime/muon/muon_run.h"
#include "support/libtorch_calls.h"
#include "support/tensor_memory.h"
#include "tandem/collectives.h"

namespace tandem::test {
namespace {

constexpr auto kMarkedExperts = MuonParameter::Mark::kExperts;

MuonModel one_unit(std::vector<MuonParameter> parameters) { return {std::move(parameters), {}}; }

/// One step moves each matrix of `weight`, which is wide, by an orthogonal one times its scale.
void expect_orthogonal_step(const MuonParameter& weight) {
  MuonRun run({}, {.lr = 1, .weight_decay = 0}, one_unit({weight}));
  const auto before = run.weights()[0];
  run.step();
  for (const auto& part : PlainMuon::matrices_in(run.weights()[0] - before, weight.rows)) {
    const auto values = at::linalg_svdvals(part) / (0.2 * std::sqrt(part.size(1)));
    EXPECT_GT(values.min().item<double>(), 0.6);
    EXPECT_LT(values.max().item<double>(), 1.25);
  }
}

TEST(Muon, FollowsTorchOnMatricesAcrossShardBordersInEveryLayout) {
  for (const int shard_size : detail::divisors_of(world().size())) {
    for (const int expert_size : detail::divisors_of(shard_size)) {
      SCOPED_TRACE(detail::concat("shard size ", shard_size, ", expert size ", expert_size));
      MuonRun run({.shard_size = shard_size, .expert_size = expert_size});
      run.train();
      run.expect_as_reference();
    }
  }
}

TEST(Muon, FollowsTorchWithOtherOptionsAndInManyRounds) {
  MuonRun run({}, {.lr = 0.05,
                   .weight_decay = 1,
                   .momentum = 0.6,
                   .nesterov = false,
                   .ns_steps = 2,
                   .eps = 0.5,
                   .beta1 = 0.5,
                   .beta2 = 0.7,
                   .adamw_eps = 0.05,
                   .round_elements = 1});
  run.train();
  run.expect_as_reference();
}

// AdamW's first step is a matrix of signs, whose singular values here reach 12.
TEST(Muon, OrthogonalisesByDefaultThoughItsSlicesAreFlat) {
  expect_orthogonal_step({"weight", {20, 64}, {20}});
}

// The parts of one orthogonal matrix would have singular values down to 0.2.
TEST(Muon, OrthogonalisesJoinedMatricesAndExpertsOneByOne) {
  expect_orthogonal_step({"qkv", {48, 36}, {24, 12, 12}});
  expect_orthogonal_step({"gate_up", {5, 48, 36}, {24, 24}, kMarkedExperts});
}

TEST(Muon, UpdatesOnceAStepWhateverTheMicroBatches) {
  MuonRun run;
  run.train({.micro_batches = 3});
  run.expect_as_reference();
}

TEST(Muon, ClipsBeforeTheMomentum) {
  MuonRun run({.max_grad_norm = 0.5});
  run.train();
  run.expect_as_reference();
}

TEST(Muon, RanksWithEmptyShardsTakePart) {
  for (const auto offload : {Offload::kNone, Offload::kOptimizer}) {
    MuonRun run({.offload = offload}, kMuonOptions, one_unit({{"tiny", {7, 5}, {7}}}));
    EXPECT_EQ(run.engine.parameters()[0].numel(), world().rank() == 0 ? 35 : 0);
    run.train();
    run.expect_as_reference();
  }
}

TEST(Muon, AGradientOfZerosOnlyDecays) {
  MuonRun run;
  const auto before = run.weight("layer1.gate_up");
  run.step({.zero = {"gate_up"}});
  const double kept = 1 - (kMuonOptions.lr * kMuonOptions.weight_decay);
  EXPECT_LE(relative_error(run.weight("layer1.gate_up"), before * kept), 1e-6);
}

TEST(Muon, LeavesAParameterWithoutAGradientAndItsMomentumAlone) {
  MuonRun run;
  run.train();
  const auto before = run.weight("layer0.qkv");
  run.train({.unused = {"qkv", "down", "bias"}});
  EXPECT_TRUE(run.weight("layer0.qkv").equal(before));
  run.train({.unused = {"square", "qkv", "gate_up", "down", "wide", "tall", "tiny"}});
  run.train();
  run.expect_as_reference();
}

TEST(Muon, ASkippedStepChangesNothingAndLeavesNoTrace) {
  for (const auto& options : std::vector<EngineOptions>{
           {}, {.offload = Offload::kOptimizer}, {.state_dtype = at::kBFloat16}}) {
    MuonRun run(options);
    run.train();
    const auto weights = run.weights();
    const auto state = run.state();
    EXPECT_TRUE(run.step({.size = is_last_rank() ? INFINITY : 1}).skipped());
    EXPECT_TRUE(identical(run.weights(), weights));
    EXPECT_TRUE(identical(run.state(), state));
    run.train({.unused = {"wide"}});
    run.expect_as_reference(options.state_dtype == at::kFloat ? 0.05 : 0.15);
  }
}

TEST(Muon, FollowsTheRatesOfItsGroups) {
  auto halved = kMuonOptions;
  halved.lr /= 2;
  MuonRun expected({}, halved);
  expected.train();
  MuonRun run;
  for (auto& group : run.optimizer->param_groups()) group.options().set_lr(halved.lr);
  run.train();
  EXPECT_TRUE(identical(run.weights(), expected.weights()));
}

TEST(Muon, TakesTheMatricesOfUnitsAndKeepsOneMomentForThem) {
  MuonRun run;
  const auto& counts = run.optimizer->counts();
  EXPECT_EQ(counts.matrices, (2 * (6 + 36)) + 1);
  EXPECT_EQ(counts.matrix_elements, (2 * (576 + 510 + 1848 + 924 + 650 + 630)) + 35);
  EXPECT_EQ(counts.adamw_elements, (2 * (24 + 132 + 60 + 108 + 152)) + 80);
  run.step();
  auto kept = torch::zeros({}, at::kLong);
  for (const auto& each : run.state()) kept += each.dim() == 1 ? each.numel() : 0;
  all_reduce(world(), kept);
  EXPECT_EQ(kept.item<std::int64_t>(), counts.matrix_elements + (2 * counts.adamw_elements));
}

TEST(Muon, LeavesLibtorchsEmbeddingsToAdamWWithoutAMark) {
  Engine engine(world());
  torch::nn::Module model;
  model.register_module("embedding", engine.shard(torch::nn::Embedding(11, 6)).ptr());
  model.register_module("layer", engine.shard(torch::nn::Linear(6, 5)).ptr());
  engine.attach(model);
  const Muon optimizer(engine);
  EXPECT_EQ(optimizer.counts().matrix_elements, 30);
  EXPECT_EQ(optimizer.counts().adamw_elements, 66 + 5);
}

/// How many matrices this rank orthogonalises in `action`, by their norms.
std::int64_t matrices_done(const std::function<void()>& action) {
  static std::int64_t count = 0;
  const auto enter = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    if (std::string_view(call.name()) == "aten::linalg_vector_norm")
      count += call.inputs()[0].toTensor().size(0);
    return nullptr;
  };
  const auto handle =
      at::addThreadLocalCallback(at::RecordFunctionCallback(enter).needsInputs(true));
  const auto remove = c10::make_scope_exit([&] { at::removeCallback(handle); });
  count = 0;
  action();
  return count;
}

TEST(Muon, EachMatrixIsDoneOnceAndAllRanksShareTheWorkAlsoAsReplicas) {
  for (const int shard_size : detail::divisors_of(world().size())) {
    // The first ranks hold all the matrices.
    MuonRun run({.shard_size = shard_size}, kMuonOptions,
                one_unit({{"experts", {12, 16, 8}, {8, 8}, kMarkedExperts}, {"bias", {2000}}}));
    run.backward();
    const auto done = matrices_done([&] { run.engine.step(*run.optimizer); });
    EXPECT_EQ(done, 24 / world().size()) << shard_size;
  }
}

TEST(Muon, LaunchesDoNotGrowWithTheExpertsAndTheHostReadsNothing) {
  const auto calls_with = [](std::int64_t experts) {
    MuonRun run({}, kMuonOptions,
                one_unit({{"gate_up", {experts, 16, 8}, {8, 8}, kMarkedExperts},
                          {"down", {experts, 8, 4}, {8}, kMarkedExperts}}));
    run.step();
    run.backward();
    run.engine.finish_gradients();
    auto calls = libtorch_calls([&] { run.engine.step(*run.optimizer); });
    EXPECT_EQ(calls["aten::item"] + calls["aten::_local_scalar_dense"], 0);
    EXPECT_EQ(calls["aten::baddbmm"], 2 * 3 * 5);
    EXPECT_LE(calls["aten::_foreach_copy_"], 4);
    return calls["aten::copy_"];
  };
  EXPECT_LE(calls_with(128), calls_with(12) + 8);
}

TEST(Muon, RoundsBoundItsTemporaryMemory) {
  const auto peak_with = [](std::int64_t round_elements) {
    MuonRun run({}, {.ns_steps = 1, .round_elements = round_elements},
                one_unit({{"experts", {192, 16, 256}, {16}, kMarkedExperts}}));
    run.step();
    run.backward();
    run.engine.finish_gradients();
    return measure_device_tensors([&] { run.engine.step(*run.optimizer); }).peak;
  };
  EXPECT_LT(4 * peak_with(4 * 16 * 256), peak_with(0));
}

}  // namespace
}  // namespace tandem::test
