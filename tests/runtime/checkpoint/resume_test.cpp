#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <fstream>

#include "checkpoint/stored.h"
#include "support/errors.h"
#include "support/numbers.h"
#include "support/own_adam.h"
#include "support/shared_folder.h"
#include "support/trainer.h"
#include "tandem/optim.h"

namespace tandem::test {
namespace {

namespace fs = std::filesystem;
namespace optim = torch::optim;
using testing::ElementsAre;

template <typename Optimizer, typename Options>
TrainerOptions with(Options options) {
  return {.optimizer = [options](const Tensors& slices) {
    return std::make_unique<Optimizer>(slices, options);
  }};
}

class Resume : public testing::Test {
 protected:
  /// Saves steps 2 and 4.
  void run_first(const TrainerOptions& options = {}) {
    Trainer trainer(folder.path(), options);
    for (const int step : {2, 4}) {
      trainer.train_to(step);
      trainer.checkpoints.save(step);
      states[step] = trainer.state();
    }
  }
  testing::AssertionResult is_refused(const TrainerOptions& options,
                                      std::initializer_list<std::string> words) {
    Trainer trainer(folder.path(), options);
    const auto before = trainer.state();
    auto result = refuses([&] { trainer.checkpoints.resume(); }, words);
    EXPECT_TRUE(identical(trainer.state(), before));
    EXPECT_EQ(trainer.optimizer->state().size(), 0);
    return result;
  }
  void edit_manifest(const std::function<void(detail::Manifest&)>& edit) {
    folder.change([&](const Folder& own) {
      auto manifest = detail::StoredCheckpoint(own.path() / "step-00000004").manifest();
      edit(manifest);
      own.write("step-00000004/manifest.json", manifest.text());
    });
  }

  SharedFolder folder;
  std::map<int, Tensors> states;
};

TEST_F(Resume, IsBitIdenticalToAnUnbrokenRunWithEveryOptimizerAndInFp16) {
  const TrainerOptions cases[] = {
      {},
      {.dtype = torch::kHalf},
      with<SGD>(SGDOptions{.lr = 0.1, .momentum = 0.9}),
      with<SGD>(SGDOptions{.lr = 0.1}),
      with<OwnAdam>(optim::AdamOptions(0.01)),
      with<optim::AdamW>(optim::AdamWOptions(0.01).amsgrad(true)),
      with<optim::Adam>(optim::AdamOptions(0.01)),
      with<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9).dampening(0.5)),
      with<optim::RMSprop>(optim::RMSpropOptions(0.01).centered(true)),
      with<optim::Adagrad>(optim::AdagradOptions(0.1).lr_decay(0.1))};
  for (auto options : cases) {
    const SharedFolder own;
    Tensor output;
    Tensors unbroken;
    double scale = 0;
    {
      Trainer trainer(own.path(), options);
      EXPECT_EQ(trainer.checkpoints.resume(), std::nullopt);
      trainer.train([&] {
        if (trainer.steps == 4) output = trainer.evaluate();
        if (trainer.steps == 4) trainer.checkpoints.save(4);
        return true;
      });
      unbroken = trainer.state();
      scale = trainer.engine.step(*trainer.optimizer).loss_scale();
    }
    options.seed = 1;
    Trainer trainer(own.path(), options);
    EXPECT_FALSE(trainer.evaluate().equal(output));  // and that leaves old weights in the buffers
    EXPECT_EQ(trainer.checkpoints.resume(), 4);
    EXPECT_TRUE(trainer.evaluate().equal(output));
    trainer.train();
    EXPECT_EQ(trainer.steps, 8);
    EXPECT_TRUE(identical(trainer.state(), unbroken));
    EXPECT_EQ(trainer.engine.step(*trainer.optimizer).loss_scale(), scale);
    EXPECT_EQ(scale, options.dtype == torch::kHalf ? 16 : 1);
  }
}

TEST_F(Resume, RollsALiveRunBackAndFromTheEndOfAnEpochAddsNone) {
  Trainer trainer(folder.path(), {.samples = 48, .loader = {.global_batch = 12}});
  trainer.checkpoints.save(0);
  trainer.train();
  const auto after_an_epoch = trainer.state();
  EXPECT_EQ(trainer.checkpoints.resume(), 0);
  EXPECT_EQ(trainer.optimizer->state().size(), 0);
  trainer.train([&] {
    trainer.checkpoints.save(trainer.steps);
    return true;
  });
  EXPECT_EQ(trainer.checkpoints.resume(), 4);
  trainer.train();
  EXPECT_TRUE(identical(trainer.state(), after_an_epoch));
}

TEST_F(Resume, FallsBackPastEveryKindOfDamageAndSavesThatStepAgain) {
  run_first();
  const auto part =
      folder.path() / "step-00000004" / detail::Manifest::part_name(world().size() - 1);
  const auto manifest = part.parent_path() / "manifest.json";
  const auto flip = [](const fs::path& path, int from_end) {
    std::fstream file(path);
    const auto byte = static_cast<char>(file.seekg(-from_end, std::ios::end).get());
    file.seekp(-from_end, std::ios::end).put(static_cast<char>(byte ^ 1));
  };
  const std::function<void()> damages[] = {[&] { fs::resize_file(part, fs::file_size(part) - 1); },
                                           [&] { flip(part, 6000); },
                                           [&] { fs::remove(part); },
                                           [&] { flip(manifest, 100); },
                                           [&] { fs::resize_file(manifest, 0); },
                                           [&] { fs::remove(manifest); }};
  for (const auto& damage : damages) {
    folder.change([&](const Folder&) { damage(); });
    Trainer trainer(folder.path(), {.seed = 1});
    EXPECT_EQ(trainer.checkpoints.resume(), 2);
    EXPECT_TRUE(identical(trainer.state(), states[2]));
    trainer.train_to(4);
    EXPECT_TRUE(identical(trainer.state(), states[4]));
    trainer.checkpoints.save(4);
  }
  EXPECT_THAT(folder.names(),
              testing::IsSupersetOf({"step-00000002", "step-00000004", "step-00000004.damaged",
                                     "step-00000004.damaged-6"}));
}

TEST_F(Resume, NeverStartsAnewOverDamagedCheckpoints) {
  run_first();
  folder.change([](const Folder& own) {
    own.write("step-00000002/rank-00000.safetensors", "x");
    own.write("step-00000004/manifest.json", "{}");
  });
  EXPECT_TRUE(is_refused({}, {"step-00000002/rank-00000.safetensors' is damaged",
                              "step-00000004/manifest.json' is damaged"}));
  EXPECT_THAT(folder.names(), ElementsAre("lock", "step-00000002", "step-00000004"));
}

TEST_F(Resume, DoesNotTakeALaterFormatForDamage) {
  run_first();
  edit_manifest([](auto& manifest) { manifest.version = detail::Manifest::kVersion + 1; });
  EXPECT_TRUE(is_refused({}, {"format 4", "later release"}));
  EXPECT_THAT(folder.names(), ElementsAre("lock", "step-00000002", "step-00000004"));
}

TEST_F(Resume, NorAFileThatItCannotOpen) {
  run_first();
  folder.change([](const Folder& own) {
    const auto part = own.path() / "step-00000004" / detail::Manifest::part_name(0);
    fs::remove(part);
    fs::create_symlink(part, part);  // unlike a lack of rights, this stops root too
  });
  EXPECT_TRUE(is_refused({}, {"cannot read", "symbolic links"}));
  EXPECT_THAT(folder.names(), ElementsAre("lock", "step-00000002", "step-00000004"));
}

TEST_F(Resume, MissingStateIsAnErrorUnlessOnlyWeightsAreAskedFor) {
  run_first();
  edit_manifest(
      [](auto& manifest) { manifest.tensors.erase("optimizer/exp_avg_sq/model/layer4.gain"); });
  EXPECT_TRUE(is_refused({}, {"lacks 'optimizer/exp_avg_sq/model/layer4.gain'"}));
  edit_manifest([](auto& manifest) { manifest.values.erase("data/position"); });
  EXPECT_TRUE(is_refused({}, {"lacks 'data/position'"}));
  edit_manifest([](auto& manifest) { manifest.entries["other"] = "tensor"; });
  EXPECT_TRUE(is_refused({}, {"tensor 'other', which is not tracked"}));
  edit_manifest([](auto& manifest) { manifest.entries.erase("schedule"); });
  EXPECT_TRUE(is_refused({}, {"no scheduler 'schedule'", "weights_only"}));

  const SharedFolder other;
  Trainer trainer(other.path(), {.seed = 1});
  EXPECT_EQ(trainer.checkpoints.resume({.from = folder.path(), .weights_only = true}), 0);
  EXPECT_TRUE(trainer.engine.parameters()[0].equal(states[4][0]));
  EXPECT_EQ(trainer.loader.position(), 0);
  EXPECT_EQ(trainer.optimizer->state().size(), 0);
  trainer.train_to(1);
  trainer.checkpoints.save(1);
  const auto saved = trainer.state();
  trainer.train_to(2);
  EXPECT_EQ(trainer.checkpoints.resume({.from = folder.path(), .weights_only = true}), 1);
  EXPECT_TRUE(identical(trainer.state(), saved));
}

TEST_F(Resume, NamesWhatDoesNotFit) {
  const auto adding = [](const char* name, std::int64_t length) {
    return TrainerOptions{.change_model = [=](Net& net) { net.add(name, {length}); }};
  };
  run_first(adding("more", 3));
  EXPECT_TRUE(is_refused({}, {"has 'model/weight/more', which this program lacks"}));
  EXPECT_TRUE(is_refused(adding("other", 3), {"lacks 'model/weight/other'"}));
  EXPECT_TRUE(is_refused(adding("more", 4), {"'model/weight/more'", "[3]", "[4]"}));
  auto options = with<SGD>(SGDOptions{});
  options.change_model = adding("more", 3).change_model;
  EXPECT_TRUE(is_refused(options, {"was AdamW and is now SGD"}));
}

TEST_F(Resume, AFusedOptimizerAndItsStockTwinReadEachOthersState) {
  run_first();
  Tensors heads;
  for (const auto& options :
       {TrainerOptions{}, with<optim::AdamW>(optim::AdamWOptions(1).eps(1e-4))}) {
    Trainer trainer(folder.path(), options);
    trainer.checkpoints.resume();
    trainer.train();
    heads.push_back(trainer.state()[0]);
  }
  EXPECT_LE(relative_error(heads[1], heads[0]), 1e-5);
}

TEST_F(Resume, AnOptimizerOfYourOwnGoesByItsSchema) {
  const auto named = [](const OptimizerSchema& schema) {
    return TrainerOptions{.optimizer = [=](const Tensors& slices) {
      return std::make_unique<OwnAdam>(slices, optim::AdamOptions(0.01), schema);
    }};
  };
  run_first(named(own_adam_schema()));
  EXPECT_TRUE(is_refused({}, {"was OwnAdam and is now AdamW"}));
  EXPECT_TRUE(is_refused(named({.algorithm = "OwnAdam", .state = {"mean"}}),
                         {"has 'optimizer/square/model/", "which this program lacks"}));
  auto schema = own_adam_schema();
  schema.state.emplace_back("more");
  EXPECT_TRUE(is_refused(named(schema), {"lacks 'optimizer/more/model/head'"}));

  schema = own_adam_schema();
  schema.optional_state = {"more"};
  Trainer trainer(folder.path(), named(schema));
  EXPECT_EQ(trainer.checkpoints.resume(), 4);
  trainer.train_to(5);
  trainer.checkpoints.save(5);
  trainer.checkpoints.wait();
  const detail::StoredCheckpoint stored(folder.path() / "step-00000005");
  EXPECT_TRUE(stored.manifest().tensors.contains("optimizer/more/model/head"));
}

TEST_F(Resume, OptionalObjectsMayBeNewButAreDroppedOnlyIfChangesAreAllowed) {
  run_first();
  const ResumeOptions optional = {.optional = {"ema"}};
  std::int64_t updates = 7;
  {
    Trainer trainer(folder.path());
    trainer.checkpoints.track("ema.updates", updates);
    EXPECT_TRUE(
        refuses([&] { trainer.checkpoints.resume({.optional = {"em"}}); }, {"ema.updates"}));
    EXPECT_EQ(trainer.checkpoints.resume(optional), 4);
    EXPECT_EQ(updates, 7);
    trainer.checkpoints.save(5);
  }
  {
    Trainer trainer(folder.path());
    EXPECT_TRUE(
        refuses([&] { trainer.checkpoints.resume(optional); }, {"'ema'", "--allow-changes"}));
    EXPECT_EQ(trainer.checkpoints.resume({.allow_changes = true, .optional = {"ema"}}), 5);
  }
  Trainer trainer(folder.path());
  updates = 0;
  trainer.checkpoints.track("ema.updates", updates);
  trainer.checkpoints.resume({.weights_only = true, .optional = {"ema"}});
  EXPECT_EQ(updates, 7);
  EXPECT_EQ(trainer.steps, 0);
}

TEST_F(Resume, ChangedSettingsAreNamedUnlessTheyAreAllowed) {
  run_first({.checkpoints = {.settings = {{"task", "a"}}}});
  TrainerOptions options{.checkpoints = {.settings = {{"task", "b"}}}};
  options.loader.global_batch = 24;
  options.loader.seed = 5;
  EXPECT_TRUE(is_refused(options,
                         {"task was 'a' and is now 'b'", "global batch was '12'", "seed was '0'"}));
  for (const int samples : {50, 51}) {
    options.samples = samples;
    Trainer trainer(folder.path(), options);
    EXPECT_EQ(trainer.checkpoints.resume({.allow_changes = true}), 4);
    EXPECT_EQ(trainer.loader.position(), samples == 50 ? 48 : 0);
  }
}

TEST_F(Resume, RollsBackPastADestructiveUpdateThatNoLossReflects) {
  Trainer trainer(folder.path(), {.checkpoints = {.keep = 1}});
  trainer.train_to(1);
  trainer.checkpoints.save(1);
  const auto healthy = trainer.state();
  trainer.optimizer->param_groups()[0].options().set_lr(1e4);
  trainer.train_to(2);
  trainer.checkpoints.save(2);
  EXPECT_EQ(trainer.checkpoints.resume(), 2);
  EXPECT_FALSE(trainer.checkpoints.rolled_back());

  EXPECT_EQ(trainer.checkpoints.resume({.weights_only = true, .rollback = true}), 1);
  EXPECT_THAT(folder.names(), ElementsAre("lock", "step-00000001", "step-00000002"));
  EXPECT_TRUE(refuses([&] { trainer.checkpoints.save(1); }, {"call resume first"}));

  EXPECT_EQ(trainer.checkpoints.resume({.rollback = true}), 1);
  EXPECT_TRUE(trainer.checkpoints.rolled_back());
  EXPECT_TRUE(identical(trainer.state(), healthy));
  EXPECT_THAT(folder.names(), ElementsAre("lock", "step-00000001", "step-00000002.diverged"));
}

TEST_F(Resume, CoversSeveralEnginesInOneCheckpoint) {
  Trainer trainer(folder.path());
  Engine engine(world());
  Net other(&engine, false, torch::kFloat);
  other.fill(5);
  engine.attach(other);
  trainer.checkpoints.track("critic", engine);
  const auto strided = torch::rand({3, 2}).to(engine.device()).t();
  trainer.checkpoints.track("table", strided);
  const Tensors before = {engine.parameters()[0].clone(), strided.clone()};
  trainer.checkpoints.save(0);
  engine.edit(other, [](const std::string&, Tensor& tensor) { tensor.zero_(); });
  strided.zero_();
  trainer.checkpoints.resume();
  EXPECT_TRUE(identical({engine.parameters()[0], strided}, before));
}

}  // namespace
}  // namespace tandem::test
