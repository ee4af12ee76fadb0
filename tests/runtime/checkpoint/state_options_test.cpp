// Checkpoints, imports and exports with offloading, a bf16 state and FP8.
#include <malloc.h>
#include <torch/utils.h>

#include <atomic>
#include <cerrno>
#include <optional>
#include <stdexcept>
#include <thread>

#include "checkpoint/health.h"
#include "checkpoint/stored.h"
#include "support/disk_faults.h"
#include "support/errors.h"
#include "support/net.h"
#include "support/own_adam.h"
#include "support/shared_folder.h"
#include "tandem/checkpoints.h"
#include "tandem/fp8.h"
#include "tandem/nn.h"
#include "tandem/optim.h"
#include "tandem/weights.h"

namespace tandem::test::state_options {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr std::int64_t kFp8Width = 32;

EngineOptions choice(bool offloads, at::ScalarType state_dtype = at::kFloat, bool fp8 = false) {
  return {.compute_dtype = at::kBFloat16,
          .offload = offloads ? Offload::kOptimizer : Offload::kNone,
          .offload_chunk = 320,
          .state_dtype = state_dtype,
          .rounding_seed = 5,
          .fp8 = fp8,
          .fp8_min_width = 0};
}

std::vector<EngineOptions> all_choices() {
  std::vector<EngineOptions> all;
  for (const bool offloads : {false, true}) {
    for (const auto dtype : {at::kFloat, at::kBFloat16}) {
      for (const bool fp8 : {false, true}) all.push_back(choice(offloads, dtype, fp8));
    }
  }
  return all;
}

std::string name_of(const EngineOptions& options) {
  return detail::concat(options.offload == Offload::kNone ? "resident " : "offloaded ",
                        options.state_dtype, options.fp8 ? " fp8" : "");
}

struct ModelOptions {
  int seed = 0;
  /// The length of the root's parameter.
  std::int64_t root = 5;
  bool has_own_optimizer = false;
};

/// Two units whose matrices allow FP8. Its steps are the same on every rank.
struct Model {
  explicit Model(const EngineOptions& options, const ModelOptions& own = {})
      : engine(world(), options), net(&engine, false, options.compute_dtype) {
    torch::manual_seed(own.seed);
    net.add("root", {own.root});
    for (int i = 0; i < 2; ++i) {
      const auto layer = make_layer([](LayerImpl& self, const Tensors& x) {
        return Tensors{x[0] + nn::linear(x[0], self["weight"], self["bias"]).tanh()};
      });
      allow_fp8({layer->add("weight", {kFp8Width, kFp8Width})});
      layer->add("bias", {kFp8Width});
      net.push(layer);
    }
    engine.attach(net);
    if (own.has_own_optimizer) {
      optimizer = std::make_unique<OwnAdam>(engine.parameters(), torch::optim::AdamOptions(0.01));
    } else {
      optimizer = std::make_unique<AdamW>(engine.parameters(), AdamWOptions{.lr = 0.01});
    }
  }

  Tensor output() const {
    const auto rows = torch::arange(3 * kFp8Width).sin().view({3, kFp8Width});
    return net.through(rows.to(engine.device(), engine.compute_dtype())) * net["root"][0];
  }
  Tensor evaluate() const {
    const torch::NoGradGuard no_grad;
    return output();
  }
  void train(int steps) {
    for (int i = 0; i < steps; ++i) {
      engine.backward(score(output()));
      engine.step(*optimizer);
    }
  }
  /// Copies of this rank's slices, in fp32 on the host.
  Tensors weights() const {
    Tensors all = engine.parameters();
    for (auto& each : all) each = each.detach().to(at::kCPU, at::kFloat, false, true);
    return all;
  }
  void track(Checkpoints& checkpoints) {
    checkpoints.track("model", engine);
    checkpoints.track("optimizer", *optimizer);
  }

  Engine engine;
  Net net;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
};

struct SavedModel : Model {
  SavedModel(const fs::path& folder, const EngineOptions& options, const ModelOptions& own = {})
      : Model(options, own), checkpoints(world(), folder, {.keep = 0}) {
    track(checkpoints);
  }

  Checkpoints checkpoints;
};

/// The whole weights and optimizer state in a checkpoint, in the order of their names.
Tensors state_in(const fs::path& path) {
  detail::StoredCheckpoint stored(path);
  stored.verify();
  Tensors all;
  for (const auto& [name, tensor] : stored.manifest().tensors) {
    if (tensor.per_rank) continue;
    all.push_back(
        torch::empty({tensor.count()}, tensor.dtype == "BF16" ? at::kBFloat16 : at::kFloat));
    stored.read(tensor, 0, tensor.count(), all.back().data_ptr());
  }
  return all;
}

/// Holds back every write of this process until a while after `open_soon`, then fails it with
/// `error`.
class SlowDisk {
 public:
  explicit SlowDisk(int error = 0)
      : hook_([this, error](const std::string& call, const std::string&) {
          while (call == "pwrite" && !is_open_) std::this_thread::sleep_for(1ms);
          return call == "pwrite" ? error : 0;
        }) {}

  void open_soon() {
    opener_ = std::jthread([this] {
      std::this_thread::sleep_for(200ms);
      is_open_ = true;
    });
  }

 private:
  std::atomic<bool> is_open_ = false;
  DiskHook hook_;
  std::jthread opener_;
};

class StateOptions : public testing::Test {
 protected:
  /// Trains for two steps, and returns the checkpoint.
  fs::path save_two_steps(const std::string& name, const EngineOptions& options) const {
    SavedModel run(folder.path() / name, options);
    run.train(2);
    run.checkpoints.save(2);
    return folder.path() / name / "step-00000002";
  }

  SharedFolder folder;
};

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
  for (const auto& from : {choice(false), choice(true, at::kFloat, true),
                           choice(false, at::kBFloat16, true), choice(true, at::kBFloat16)}) {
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
  const auto narrow = manifest(choice(true, at::kBFloat16, true));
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

TEST_F(StateOptions, WhateverChangesOffloadedStateWaitsForItsWriter) {
  const auto first = save_two_steps("first", choice(false));
  const auto expected = state_in(first);
  const auto earlier = folder.path() / "earlier";
  const auto exported = folder.path() / "export";
  {
    SavedModel run(earlier, choice(false), {.seed = 1});
    run.train(1);
    run.checkpoints.save(1);
    export_weights(run.engine, exported);
  }
  SavedModel run(folder.path() / "run", choice(true));
  Checkpoints others(world(), earlier);
  run.track(others);
  const std::function<void()> changes[] = {
      [&] { run.train(1); },
      [&] { run.engine.edit(run.net, [](const std::string&, Tensor& each) { each.zero_(); }); },
      [&] { run.engine.edit_slices([&] { run.engine.parameters()[0].zero_(); }); },
      [&] { import_weights(run.engine, exported); }, [&] { others.resume(); }};
  int step = 2;
  for (const auto& change : changes) {
    run.checkpoints.resume({.from = first});
    SlowDisk disk;
    run.checkpoints.save(++step);
    run.evaluate();  // would hang if the save were not in the background
    disk.open_soon();
    change();
    run.checkpoints.wait();
    EXPECT_TRUE(
        identical(state_in(folder.path() / "run" / detail::concat("step-0000000", step)), expected))
        << "change " << step - 3;
  }
}

TEST_F(StateOptions, AFailedOrAbandonedSaveHoldsNothingBack) {
  Model unbroken(choice(true));
  unbroken.train(3);
  Model run(choice(true));
  run.train(1);
  {
    Checkpoints checkpoints(world(), folder.path() / "failed");
    run.track(checkpoints);
    SlowDisk disk(is_last_rank() ? ENOSPC : 0);
    checkpoints.save(1);
    disk.open_soon();
    run.train(1);
    EXPECT_TRUE(refuses([&] { checkpoints.wait(); }, {"step 1 was not saved", "No space left"}));
  }
  std::optional<SlowDisk> disk;
  const auto abandon = [&] {
    Checkpoints checkpoints(world(), folder.path() / "abandoned");
    run.track(checkpoints);
    disk.emplace();
    checkpoints.save(2);
    disk->open_soon();
    throw std::runtime_error("the cause");
  };
  EXPECT_TRUE(refuses<std::runtime_error>(abandon, {"the cause"}));
  run.train(1);
  EXPECT_TRUE(identical(run.weights(), unbroken.weights()));
}

TEST_F(StateOptions, TheEngineAndTheOptimizerMayGoWhileTheyAreWritten) {
  const auto expected = state_in(save_two_steps("first", choice(false)));
  Checkpoints checkpoints(world(), folder.path() / "run");
  auto run = std::make_unique<Model>(choice(true));
  run->train(2);
  run->track(checkpoints);
  SlowDisk disk;
  checkpoints.save(2);
  run.reset();
  const Model heir(choice(true), {.seed = 1});  // would get the memory, had that been freed
  disk.open_soon();
  checkpoints.wait();
  EXPECT_TRUE(identical(state_in(folder.path() / "run/step-00000002"), expected));
}

std::int64_t heap_in_use() {
  return static_cast<std::int64_t>(mallinfo2().uordblks + mallinfo2().hblkhd);
}

/// How far the heap grows above its present size during `action`, as a thread sees it.
std::int64_t heap_growth(const std::function<void()>& action) {
  const auto before = heap_in_use();
  std::int64_t peak = before;
  {
    const std::jthread sampler([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(100us))
        peak = std::max(peak, heap_in_use());
    });
    action();
  }
  return std::max(peak, heap_in_use()) - before;
}

TEST_F(StateOptions, NeitherSavingNorResumingTakesASecondCopyOfOffloadedState) {
  constexpr std::int64_t kSliceBytes = 16 << 20;
  constexpr std::int64_t kPiece = 6 << 20;  // one that is read from a file, and small change
  const ModelOptions large{.root = kSliceBytes / 4 * world().size()};
  for (const bool offloads : {false, true}) {
    const auto place = folder.path() / (offloads ? "offloaded" : "resident");
    auto options = choice(offloads);
    options.offload_chunk = 1 << 20;
    Model run(options, large);
    run.train(1);
    std::optional<Checkpoints> checkpoints;
    const auto saving = heap_growth([&] {
      run.track(checkpoints.emplace(world(), place));
      checkpoints->save(1);
      checkpoints->wait();
    });
    if (!offloads) {
      EXPECT_GT(saving, 2 * kSliceBytes) << "the measure must see a copy";
      continue;
    }
    EXPECT_LT(saving, 1 << 20);
    EXPECT_LT(heap_growth([&] { checkpoints->resume(); }), kPiece) << "over live state";
    checkpoints.reset();
    Model later(options, large);
    later.track(checkpoints.emplace(world(), place));
    EXPECT_LT(heap_growth([&] { checkpoints->resume(); }), kPiece);
    EXPECT_TRUE(identical(later.weights(), run.weights()));
  }
}

}  // namespace
}  // namespace tandem::test::state_options
