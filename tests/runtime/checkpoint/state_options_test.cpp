// Checkpoints, imports and exports with offloading, a bf16 state and FP8.
#include "runtime/checkpoint/state_options.h"

#include <torch/optim/sgd.h>

#include "checkpoint/health.h"
#include "kernels/table.h"
#include "support/errors.h"
#include "tandem/collectives.h"
#include "tandem/weights.h"

namespace tandem::test::state_options {
namespace {

bool has_fp8() { return detail::kernels::has_fp8(device(world())); }

std::vector<EngineOptions> all_choices() {
  std::vector<EngineOptions> all;
  for (const bool offloads : {false, true}) {
    for (const auto dtype : {at::kFloat, at::kBFloat16}) {
      all.push_back(choice(offloads, dtype));
      if (has_fp8()) all.push_back(choice(offloads, dtype, true));
    }
  }
  return all;
}

std::string name_of(const EngineOptions& options) {
  return detail::concat(options.offload == Offload::kNone ? "resident " : "offloaded ",
                        options.state_dtype, options.fp8 ? " fp8" : "");
}

TEST_F(StateOptions, AResumedRunGivesTheSameBitsUnderEach) {
  for (const auto& options : all_choices()) {
    SCOPED_TRACE(name_of(options));
    const bool has_own_optimizer = options.fp8;
    const auto place = folder.path() / name_of(options);
    Tensors unbroken;
    {
      SavedModel run(place, options, {.has_own_optimizer = has_own_optimizer});
      EXPECT_EQ(run.engine.fp8_layers().in_fp8, options.fp8 ? 2 : 0);
      run.train(2);
      run.checkpoints.save(70);  // which is not the count of updates
      run.train(2);
      unbroken = run.weights();
      run.checkpoints.resume();
      run.train(2);
      EXPECT_TRUE(identical(run.weights(), unbroken)) << "over live state";
    }
    SavedModel run(place, options, {.seed = 1, .has_own_optimizer = has_own_optimizer});
    run.evaluate();  // leaves old weights in the buffers
    EXPECT_EQ(run.checkpoints.resume(), 70);
    run.train(2);
    EXPECT_TRUE(identical(run.weights(), unbroken));
  }
}

TEST_F(StateOptions, GoingBackToBeforeTheFirstStepClearsOffloadedState) {
  SavedModel run(folder.path(), choice(true));
  run.checkpoints.save(0);
  run.train(2);
  const auto first = run.weights();
  run.checkpoints.resume();
  run.train(2);
  EXPECT_TRUE(identical(run.weights(), first));
}

TEST_F(StateOptions, ACheckpointMovesToEveryOtherChoiceAndSplit) {
  int moves = 0;
  for (const auto& from : {choice(false), choice(true, at::kFloat, has_fp8()),
                           choice(false, at::kBFloat16, has_fp8()), choice(true, at::kBFloat16)}) {
    const auto source = save_two_steps(name_of(from), from);
    for (auto to : all_choices()) {
      SCOPED_TRACE(name_of(from) + " to " + name_of(to));
      to.shard_size = ++moves % 3 == 0 ? 1 : 0;
      const auto place = folder.path() / std::to_string(moves);
      SavedModel run(place, to, {.seed = 1});
      EXPECT_EQ(run.checkpoints.resume({.from = source}), 2);
      run.checkpoints.save(2);
      run.checkpoints.wait();
      auto expected = state_in(source);
      for (auto& each : expected) each = each.numel() > 1 ? each.to(to.state_dtype) : each;
      EXPECT_TRUE(identical(state_in(place / "step-00000002"), expected));
    }
  }
}

TEST_F(StateOptions, OffloadingMayChangeAtAResumeWithoutChangingABit) {
  for (const auto dtype : {at::kFloat, at::kBFloat16}) {
    Model unbroken(choice(false, dtype));
    unbroken.train(6);
    Tensors moved;
    for (const bool offloads : {false, true, false}) {
      SavedModel run(folder.path() / c10::toString(dtype), choice(offloads, dtype));
      const auto last = run.checkpoints.resume().value_or(0);
      run.train(2);
      run.checkpoints.save(last + 2);
      moved = run.weights();
    }
    EXPECT_TRUE(identical(moved, unbroken.weights()));
  }
}

TEST_F(StateOptions, NoneNeedsANewFormatAndOnlyBf16AddsToIt) {
  const auto manifest = [&](const EngineOptions& options) {
    return detail::StoredCheckpoint(save_two_steps(name_of(options), options)).manifest();
  };
  const auto usual = manifest(choice(false));
  const auto narrow = manifest(choice(true, at::kBFloat16, has_fp8()));
  EXPECT_EQ(manifest(choice(true)).text(), usual.text());
  EXPECT_FALSE(usual.values.contains("model/updates"));
  EXPECT_EQ(narrow.version, 1);
  EXPECT_EQ(narrow.values.at("model/updates"), "2");
  EXPECT_EQ(narrow.tensors.at("model/weight/root").dtype, "BF16");
  EXPECT_EQ(narrow.tensors.at("optimizer/exp_avg/model/root").dtype, "BF16");
  const auto norm = [](const detail::Manifest& each) {
    return detail::EngineRecord::of(each, "model").weight_norm.value_or(0);
  };
  EXPECT_NEAR(norm(narrow) / norm(usual), 1, 0.02);
}

TEST_F(StateOptions, WeightsGoOutAndComeBackUnderEach) {
  for (const auto& options : all_choices()) {
    SCOPED_TRACE(name_of(options));
    Model trained(options);
    trained.train(1);
    check_weights(trained.engine);
    export_weights(trained.engine, folder.path());
    Model other(options, {.seed = 1});
    EXPECT_FALSE(other.evaluate().equal(trained.evaluate()));
    import_weights(other.engine, folder.path());
    EXPECT_TRUE(identical(other.weights(), trained.weights()));
    EXPECT_TRUE(other.evaluate().equal(trained.evaluate()));
    other.engine.edit_slices([&] { other.engine.parameters()[0].fill_(NAN); });
    EXPECT_TRUE(refuses([&] { check_weights(other.engine); }, {"'root'", "not finite"}));
  }
}

/// Updates the slices of `param_groups()` themselves, or with `mixes_devices` fails as a GPU would.
class Bypassing final : public tandem::Optimizer {
 public:
  Bypassing(const Tensors& slices, bool mixes_devices)
      : Optimizer({.algorithm = "Bypassing", .counts_steps = false}, {slices},
                  std::make_unique<torch::optim::SGDOptions>(0.1)),
        mixes_devices_(mixes_devices) {}

 private:
  void update(const Tensor& divisor, const Tensor& skip) override {
    if (skip.item<float>() != 0) return;
    TORCH_CHECK(!mixes_devices_, "Expected all tensors to be on the same device");
    for (const auto& slice : param_groups()[0].params()) slice.sub_(slice.grad() / divisor, 0.1);
  }

  bool mixes_devices_;
};

TEST_F(StateOptions, AnOptimizerThatBypassesItsPiecesStopsTheEngineAndNothingIsSaved) {
  Model usual(choice(false));
  usual.optimizer = std::make_unique<Bypassing>(usual.engine.parameters(), false);
  const auto before = usual.evaluate();
  usual.train(1);
  EXPECT_FALSE(usual.evaluate().equal(before));

  const std::pair<EngineOptions, bool> cases[] = {
      {choice(true), false}, {choice(true), true}, {choice(false, at::kBFloat16), false}};
  for (auto [options, mixes_devices] : cases) {
    options.shard_size = 1;  // so that all ranks have pieces, and throw at the same point
    Model run(options);
    run.optimizer = std::make_unique<Bypassing>(run.engine.parameters(), mixes_devices);
    Checkpoints checkpoints(world(), folder.path());
    run.track(checkpoints);
    run.engine.backward(score(run.output()) * NAN);
    EXPECT_TRUE(run.engine.step(*run.optimizer).skipped());
    EXPECT_TRUE(refuses([&] { run.train(1); }, {"Bypassing", "slices_to_update"}));
    EXPECT_TRUE(refuses([&] { checkpoints.save(1); }, {"engine stopped"}));
    EXPECT_TRUE(refuses([&] { export_weights(run.engine, folder.path()); }, {"engine stopped"}));
  }
}

}  // namespace
}  // namespace tandem::test::state_options
