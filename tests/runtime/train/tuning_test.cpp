#include <torch/nn/modules/container/sequential.h>
#include <torch/utils.h>

#include <filesystem>
#include <functional>
#include <limits>
#include <map>

#include "io/file.h"
#include "io/safetensors.h"
#include "runtime/train/training.h"
#include "support/errors.h"
#include "tandem/freeze.h"
#include "tandem/lora.h"

namespace tandem::test {
namespace {

/// Runs whose validations have the scores that a test dictates.
class KeepingTheBest : public Training {
 protected:
  KeepingTheBest() {
    flags.keep_best = true;
    flags.eval_every = 1;
    flags.keep = 1;
  }

  /// Returns a digest of the weights that the model ends with. `scores` are by step, from 1.
  double run(const std::vector<double>& scores, bool highest = false, std::int64_t held_out = 7) {
    flags.steps = std::ssize(scores);
    // All steps have the same samples, or a high loss could keep an earlier checkpoint too.
    train::Trainer trainer(world(), flags, {Numbers(12), Numbers(held_out)},
                           {.best = {"score", highest}});
    const auto net = make_net(trainer);
    const auto digest = [&] {
      const auto row = Numbers::row(0).unsqueeze(0).to(trainer.engine().device());
      return score(net->through(row)).cpu().item<double>();
    };
    const auto judge = [&](train::Metrics& metrics) {
      metrics.emplace_back("score", scores.at(trainer.step() - 1));
      digests[trainer.step()] = digest();
    };
    trainer.fit(*net, [&](const Batch& batch) { return net->through(batch["row"]).square(); },
                {.on_validation = judge});
    double last = 0;
    trainer.evaluate([&] { last = digest(); });
    return last;
  }

  std::vector<int> saved_steps() const {
    std::vector<int> steps;
    world().barrier();
    for (const auto& name : folder.names("checkpoints")) {
      if (name.starts_with("step-")) steps.push_back(std::stoi(name.substr(5)));
    }
    return steps;
  }

  std::map<std::int64_t, double> digests;
};

TEST_F(KeepingTheBest, ItSurvivesPruningAndResumesAndIsExported) {
  const double nan = std::numeric_limits<double>::quiet_NaN();
  const double last = run({nan, 3, 5, 4});
  EXPECT_EQ(last, digests[4]) << "without an export, the model stays as it is";
  EXPECT_THAT(saved_steps(), testing::ElementsAre(2, 4));

  flags.keep_best = false;
  run({0, 0, 0, 0, 1});
  EXPECT_THAT(saved_steps(), testing::ElementsAre(2, 5));

  flags.keep_best = true;
  flags.export_to = folder.path() / "best";
  const double best = digests[2];
  EXPECT_EQ(run({0, 0, 0, 0, 0, 3.5, 3}), best);
  EXPECT_NE(digests[7], best);
  EXPECT_THAT(saved_steps(), testing::ElementsAre(2, 7));

  flags.eval_only = true;
  EXPECT_EQ(run({0, 0, 0, 0, 0, 0, 0}), best);

  flags.eval_only = false;
  const double better = run({0, 0, 0, 0, 0, 0, 0, 2.5, 9});
  EXPECT_EQ(better, digests[8]);
  EXPECT_THAT(saved_steps(), testing::ElementsAre(8, 9));
}

TEST_F(KeepingTheBest, ItMayBeTheHighestAndComesWithItsMovingAverage) {
  flags.ema = 0.5;
  flags.export_to = folder.path() / "best";
  const double exported = run({1, 2, 3, 2, 1}, true);
  EXPECT_EQ(exported, digests[3]);
  EXPECT_NE(exported, digests[5]);
}

TEST_F(KeepingTheBest, ScoresOnOtherDataAreNotCompared) {
  run({1, 2});
  run({0, 0, 8, 9}, false, 11);
  EXPECT_THAT(saved_steps(), testing::ElementsAre(3, 4));
}

TEST_F(KeepingTheBest, ItNeedsValidationAndCheckpoints) {
  const auto fit = [&](const train::Data& data, const train::TrainerOptions& options) {
    train::Trainer trainer(world(), flags, data, options);
    const auto net = make_net(trainer);
    trainer.fit(*net, [&](const Batch& batch) { return net->through(batch["row"]).square(); });
  };
  EXPECT_TRUE(refuses([&] { fit({Numbers(30)}, {}); }, {"--keep-best", "--val-data"}));
  EXPECT_TRUE(refuses([&] { fit({Numbers(30), Numbers(7)}, {.best = {"f1"}}); }, {"'val_f1'"}));
  flags.no_save = true;
  EXPECT_TRUE(refuses([&] { fit({Numbers(30), Numbers(7)}, {}); }, {"--keep-best", "--no-save"}));

  flags.no_save = false;
  flags.eval_every = 0;
  flags.steps = 20;
  fit({Numbers(30), Numbers(7)}, {});
  EXPECT_EQ(written("val_loss").size(), 10);
}

TEST_F(Training, APretrainedRunKeepsItsRateWhenItResumes) {
  const double from_scratch = 0.4 / 576;
  const auto chosen = [&](std::optional<double> pretrained) {
    auto own = flags;
    train::set_default_lr(world(), own, from_scratch, pretrained);
    return own.lr;
  };
  EXPECT_EQ(chosen(std::nullopt), from_scratch);
  EXPECT_EQ(chosen(2e-5), 2e-5);
  for (const double rate : {from_scratch, 3e-4}) {
    flags.lr = rate;
    EXPECT_EQ(chosen(2e-5), rate);
    ++flags.steps;
    {
      train::Trainer trainer(world(), flags, {Numbers(30)});
      const auto net = make_net(trainer);
      trainer.fit(*net, [&](const Batch& batch) { return net->through(batch["row"]).square(); });
    }
    flags.lr.reset();
    EXPECT_EQ(chosen(2e-5), rate);
    EXPECT_EQ(chosen(std::nullopt), from_scratch);
  }
}

TEST_F(Training, WeightsAreLoadedOnAResumeOnlyIfSomeAreFrozen) {
  for (const bool freezes : {false, true}) {
    flags.out = folder.path() / (freezes ? "frozen" : "whole");
    int loads = 0;
    for (const std::int64_t steps : {1, 2}) {
      flags.steps = steps;
      train::Trainer trainer(world(), flags, {Numbers(30)});
      const auto net = make_net(trainer);
      const auto gain = net->add("gain", {kWidth});
      if (freezes) freeze(gain);
      const auto load = [&](Engine& engine) {
        ++loads;
        engine.edit(*net, [](const std::string&, Tensor& each) { each.fill_(0.125); });
      };
      trainer.fit(*net,
                  [&](const Batch& batch) { return net->through(batch["row"]) * (*net)["gain"]; },
                  {.load_weights = load});
    }
    EXPECT_EQ(loads, freezes ? 2 : 1);
  }
}

class OwnAdapters : public Training {
 protected:
  OwnAdapters() {
    flags.lora_rank = 2;
    flags.lora_alpha = 0.5;
    flags.lora_targets = {"up"};
    flags.export_adapter = folder.path() / "adapter";
  }

  void run(const std::function<void(torch::nn::Module&)>& prepare) {
    train::Trainer trainer(
        world(), flags, {Numbers(30)},
        {.files = {{"config.json", "{}"}, {"vocab.json", "{}"}}, .adapter = {.base_model = "a/b"}});
    torch::nn::Sequential model;
    model->push_back("up", nn::Linear(kWidth, 5));
    model->push_back("down", nn::Linear(5, 3));
    prepare(*model);
    trainer.fit(*model, [&](const Batch& batch) { return model->forward(batch["row"]).square(); });
  }
  void add_adapters(torch::nn::Module& model) const {
    nn::add_lora(model, train::lora_options(flags).value_or(nn::LoraOptions()));
  }
};

TEST_F(OwnAdapters, TheyAreExportedUnderPeftsNames) {
  run([&](torch::nn::Module& model) { add_adapters(model); });
  EXPECT_THAT(folder.names("adapter"),
              testing::ElementsAre(".tandem-export", "adapter_config.json",
                                   "adapter_model.safetensors", "vocab.json"));
  EXPECT_THAT(detail::open_safetensors(flags.export_adapter + "/adapter_model.safetensors"),
              testing::ElementsAre(testing::Key("base_model.model.up.lora_A.weight"),
                                   testing::Key("base_model.model.up.lora_B.weight")));
  const auto config =
      detail::parse_json(detail::read_file(flags.export_adapter + "/adapter_config.json", 1));
  EXPECT_EQ(config["lora_alpha"].dump(), "0.5");
  EXPECT_EQ(config["target_modules"].dump(), R"(["up"])");
  EXPECT_EQ(config["base_model_name_or_path"].dump(), R"("a/b")");
}

TEST_F(OwnAdapters, WhatPeftWouldLoseIsRefusedBeforeTheFirstStep) {
  const auto with_more = [&](torch::nn::Module& model) {
    add_adapters(model);
    model.register_parameter("gain", torch::ones({3}));
  };
  EXPECT_TRUE(refuses([&] { run(with_more); }, {"'gain'", "export the whole model"}));
  EXPECT_TRUE(refuses([&] { run([](torch::nn::Module&) {}); }, {"added no adapters"}));
  EXPECT_THAT(written("loss"), testing::IsEmpty());
}

}  // namespace
}  // namespace tandem::test
