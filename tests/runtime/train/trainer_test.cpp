#include <torch/nn/modules/batchnorm.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>

#include <filesystem>

#include "runtime/train/training.h"
#include "support/errors.h"
#include "tandem/collectives.h"
#include "tandem/weights.h"

namespace tandem::test {
namespace {

using testing::ElementsAre;

auto near_each(const std::vector<double>& expected) {
  return testing::Pointwise(testing::DoubleNear(1e-5), expected);
}

Tensor squares(const Net& net, const Batch& batch) { return net.through(batch["row"]).square(); }

TEST_F(Training, TheTrainerGivesTheLossesOfALoopOfItsParts) {
  flags.micro_batch = 2;
  flags.seed = 3;
  {
    train::Trainer trainer(world(), flags, {Numbers(30)});
    const auto net = make_net(trainer);
    EXPECT_EQ(trainer.fit(*net, [&](const Batch& batch) { return squares(*net, batch); }), 0);
  }

  auto loaders = train::make_loaders(world(), flags, {Numbers(30)});
  Engine engine(world(), train::engine_options(world(), flags));
  torch::manual_seed(3);
  Net net(&engine, false, torch::kFloat);
  net.fill(3);
  engine.attach(net);
  auto optimizer = train::make_optimizer(engine, flags.weight_decay);
  const train::LearningRate rate(flags);
  std::vector<double> losses;
  for (auto& step : loaders.training) {
    for (auto& group : optimizer.param_groups())
      group.options().set_lr(rate.at(std::ssize(losses) + 1));
    for (auto& batch : step)
      engine.backward(squares(net, batch).sum(), static_cast<double>(batch.size() * kWidth));
    losses.push_back(engine.step(optimizer).loss());
  }
  EXPECT_THAT(written("loss"), near_each(losses));
}

TEST_F(Training, TheThroughputCountsSamplesUnlessTheProgramNamesWhatItsWeightCounts) {
  for (const auto& [items, count] : {std::pair("samples", 12.0), {"pixels", 12.0 * kWidth}}) {
    flags.out = folder.path() / items;
    train::Trainer trainer(world(), flags, {Numbers(30)}, {.items = items});
    const auto net = make_net(trainer);
    double counted = 0;
    const auto note = [&](const train::StepMetrics& metrics) {
      counted = metrics.items_per_s * metrics.step_ms / 1000;
    };
    trainer.fit(*net, [&](const Batch& batch) { return squares(*net, batch); },
                {.on_report = note});
    EXPECT_NEAR(counted, count, 1e-6);
  }
}

TEST_F(Training, AllFormsOfALossAgreeInTrainingAndInValidation) {
  flags.micro_batch = 2;
  const auto results = [&](const std::string& accumulate_by, bool defers) {
    flags.out = folder.path() / (accumulate_by + (defers ? " deferred" : ""));
    flags.accumulate_by = accumulate_by;
    train::Trainer trainer(world(), flags, {Numbers(30), Numbers(7)});
    const auto net = make_net(trainer);
    net->add("head", {30, kWidth});
    trainer.fit_by_layer(*net, [&](const std::vector<Batch>& batches) -> train::Loss {
      if (net->is_training()) {
        EXPECT_EQ(std::ssize(batches), accumulate_by == "layer" ? 6 / world().size() : 1);
      }
      Tensors hidden;
      for (const auto& batch : batches) hidden.push_back(batch["row"]);
      nn::by_layer(std::vector{0, 1, 2}, hidden,
                   [&](int layer, Tensor& x) { x = net->call(layer, {x})[0]; });
      nn::DeferredLoss sum;
      Tensors parts;
      for (std::size_t i = 0; i < batches.size(); ++i) {
        const nn::Affine head{(*net)["head"]};
        if (defers) sum.add_cross_entropy(hidden[i], head, batches[i]["id"], batches[i].weights());
        parts.push_back(defers ? batches[i].weights()
                               : nn::linear_cross_entropy(hidden[i], head, batches[i]["id"]));
      }
      if (defers) return {std::move(sum), torch::cat(parts).sum()};
      return torch::cat(parts);
    });
    auto losses = written("loss");
    losses.push_back(written("val_loss").at(0));
    return losses;
  };
  const auto expected = results("batch", false);
  EXPECT_THAT(results("layer", false), near_each(expected));
  EXPECT_THAT(results("layer", true), near_each(expected));
}

TEST_F(Training, MetricsAreMeansOverAllSamplesAndEachValidationSampleCountsOnce) {
  flags.no_shuffle = true;
  flags.micro_batch = 3;
  flags.steps = 2;
  train::Trainer trainer(world(), flags, {Numbers(30), Numbers(13)});
  const auto net = make_net(trainer);
  const auto loss = [&](const Batch& batch) {
    trainer.record("id", batch["id"]);
    trainer.record("odd_id", batch["id"], batch["id"] % 2);
    EXPECT_TRUE(refuses([&] { trainer.record("loss", 1); }, {"'loss' is the Trainer's"}));
    trainer.record_count("rows", batch.weights().sum());
    return (squares(*net, batch).sum(1) * 0) + batch["id"];
  };
  const auto after_step = [&](std::int64_t, const StepStats&) {
    trainer.record("rank", world().rank());
    EXPECT_TRUE(refuses([&] { trainer.record("row", torch::ones({2})); }, {"'row'", "outside"}));
  };
  const auto on_validation = [](train::Metrics& metrics) {
    metrics.emplace_back("val_twice", 0.0);
    metrics.emplace_back("twice", 2 * std::get<double>(metrics.at(0).second));
  };
  trainer.fit(*net, loss, {.after_step = after_step, .on_validation = on_validation});
  EXPECT_THAT(written("id"), ElementsAre(5.5, 17.5));
  EXPECT_THAT(written("odd_id"), ElementsAre(6, 18));
  EXPECT_THAT(written("rows"), ElementsAre(12, 12));
  EXPECT_THAT(written("rank"), testing::Each((world().size() - 1) / 2.0));
  EXPECT_THAT(written("val_loss"), ElementsAre(6));
  EXPECT_THAT(written("val_id"), ElementsAre(6));
  EXPECT_THAT(written("val_rows"), ElementsAre(13));
  EXPECT_THAT(written("val_twice"), ElementsAre(12));
}

TEST_F(Training, AValidationDrawsTheSameNoiseEachTimeAndLeavesTrainingAsItWas) {
  const auto losses = [&](std::int64_t eval_every) {
    flags.out = folder.path() / std::to_string(eval_every);
    flags.eval_every = eval_every;
    train::Trainer trainer(world(), flags, {Numbers(30), Numbers(12)});
    const auto net = make_net(trainer);
    const auto norm = net->register_module("norm", torch::nn::BatchNorm1d(kWidth));
    net->layer(1).eval();
    trainer.fit(*net, [&](const Batch& batch) {
      EXPECT_EQ(net->layer(0).is_training(), torch::GradMode::is_enabled());
      EXPECT_FALSE(net->layer(1).is_training());
      if (!net->is_training()) {
        const auto means = all_gather(world(), norm->running_mean);
        EXPECT_TRUE(means[0].equal(means[-1]));
      }
      const auto noise = torch::randn_like(batch["row"]);
      trainer.record("noise", noise);
      return (net->through(norm->forward(batch["row"] + noise)) - noise).square();
    });
    return written("loss");
  };
  const auto undisturbed = losses(0);
  EXPECT_EQ(losses(1), undisturbed);
  const auto noise = written("val_noise");
  EXPECT_EQ(noise, std::vector<double>(4, noise.at(0)));
}

TEST_F(Training, CallbacksComeInOrderAndTheirStateIsResumed) {
  const auto calls_until = [&](std::int64_t steps) {
    flags.steps = steps;
    train::Trainer trainer(world(), flags, {Numbers(30), Numbers(5)});
    const auto net = make_net(trainer);
    std::string calls;
    const auto note = [&](const char* call, std::int64_t number) {
      calls += call + std::to_string(number) + " ";
    };
    const auto validate = [&](DataLoader& loader) {
      note("validate", loader.position());
      return train::Metrics{{"own", 1.0}};
    };
    std::int64_t seen = 0;
    trainer.fit(*net, [&](const Batch& batch) { return squares(*net, batch); },
                {.track = [&](Checkpoints& checkpoints) { checkpoints.track("seen", seen); },
                 .on_start = [&](bool resumed) { note(resumed ? "resumed" : "new", seen); },
                 .before_step = [&](std::int64_t step) { note("before", step); },
                 .before_update = [&](std::int64_t) { note("update", seen += 10); },
                 .after_step = [&](std::int64_t step, const StepStats&) { note("after", step); },
                 .validate = validate,
                 .on_report = [&](const train::StepMetrics& line) { note("report", line.step); }});
    return calls;
  };
  EXPECT_EQ(calls_until(1), "new0 before1 update10 after1 validate0 report1 ");
  EXPECT_EQ(calls_until(2), "resumed10 before2 update20 after2 validate0 report2 ");
  EXPECT_THAT(written("val_own"), ElementsAre(1, 1));
}

TEST_F(Training, TheGroupsOfAProgramsOptimizerKeepTheirRatioUnderItsSchedule) {
  const auto rates_after = [&](std::int64_t steps) {
    flags.steps = steps;
    train::Trainer trainer(world(), flags, {Numbers(30)});
    const auto net = make_net(trainer);
    std::shared_ptr<torch::optim::SGD> sgd;
    const auto make = [&](Engine& engine) {
      auto slices = engine.parameters();
      const Tensors last = {slices.back()};
      slices.pop_back();
      sgd = std::make_shared<torch::optim::SGD>(slices, torch::optim::SGDOptions(1));
      sgd->add_param_group({last, std::make_unique<torch::optim::SGDOptions>(0.25)});
      return sgd;
    };
    trainer.fit(*net, [&](const Batch& batch) { return squares(*net, batch); },
                {.optimizer = make, .learning_rate = [](std::int64_t step) {
                   return 1.0 / 64 / static_cast<double>(step);
                 }});
    return std::pair(sgd->param_groups()[0].options().get_lr(),
                     sgd->param_groups()[1].options().get_lr());
  };
  EXPECT_EQ(rates_after(1), std::pair(1.0 / 64, 1.0 / 256));
  EXPECT_EQ(rates_after(2), std::pair(1.0 / 128, 1.0 / 512));
  EXPECT_THAT(written("lr"), ElementsAre(1.0 / 64, 1.0 / 128));
}

TEST_F(Training, AProgramThatStopsEarlyValidatesSavesAndExports) {
  flags.steps = 100;
  flags.export_to = folder.path() / "export";
  train::Trainer trainer(world(), flags, {Numbers(30), Numbers(5)});
  const auto net = make_net(trainer);
  const auto after_step = [&](std::int64_t step, const StepStats&) {
    if (step == 2 && is_last_rank()) trainer.stop();
  };
  const auto loss = [&](const Batch& batch) { return squares(*net, batch); };
  EXPECT_EQ(trainer.fit(*net, loss, {.after_step = after_step}), 0);
  EXPECT_THAT(written("step"), ElementsAre(1, 2));
  EXPECT_EQ(written("val_loss").size(), 1);
  EXPECT_THAT(folder.names("checkpoints"), testing::Contains("step-00000002"));
  EXPECT_THAT(folder.names("export"), testing::Contains("model.safetensors"));
  EXPECT_TRUE(refuses([&] { trainer.fit(*net, loss); }, {"fit was called twice"}));
}

TEST_F(Training, AStopInAValidationEndsThatStepAndOneInAReportALaterOne) {
  flags.steps = 100;
  flags.eval_every = 5;
  const auto last_step = [&](bool in_report) {
    flags.out = folder.path() / (in_report ? "report" : "validation");
    train::Trainer trainer(world(), flags, {Numbers(30), Numbers(5)});
    const auto net = make_net(trainer);
    const auto stop_if = [&](bool condition) {
      if (condition && is_last_rank()) trainer.stop();
    };
    trainer.fit(
        *net, [&](const Batch& batch) { return squares(*net, batch); },
        {.on_validation = [&](train::Metrics&) { stop_if(!in_report); },
         .on_report =
             [&](const train::StepMetrics& line) { stop_if(in_report && line.step == 5); }});
    return trainer.step();
  };
  EXPECT_EQ(last_step(false), 5);
  EXPECT_EQ(written("val_loss").size(), 1);
  EXPECT_EQ(last_step(true), 6);
  EXPECT_EQ(written("val_loss").size(), 2);
}

TEST_F(Training, TheMovingAverageIsWhatIsValidatedAndExported) {
  flags.lr = 0.1;
  flags.no_save = true;
  const auto val_loss = [&](const char* name, const std::string& weights) {
    flags.out = folder.path() / name;
    train::Trainer trainer(world(), flags, {Numbers(30), Numbers(5)});
    const auto net = make_net(trainer);
    const auto on_start = [&](bool) {
      if (!weights.empty()) import_weights(trainer.engine(), weights);
    };
    trainer.fit(*net, [&](const Batch& batch) { return squares(*net, batch); },
                {.on_start = on_start});
    return written("val_loss").at(0);
  };
  const double plain = val_loss("plain", "");
  const auto losses = written("loss");
  flags.ema = 0.9;
  flags.export_to = folder.path() / "export";
  const double averaged = val_loss("averaged", "");
  EXPECT_NE(averaged, plain);
  EXPECT_EQ(written("loss"), losses);
  flags.ema = 0;
  flags.eval_only = true;
  EXPECT_EQ(val_loss("exported", std::exchange(flags.export_to, "")), averaged);
}

TEST_F(Training, ShardRecomputesTheFirstUnits) {
  flags.recompute = 2;
  train::Trainer trainer(world(), flags, {Numbers(30)});
  torch::nn::Module model;
  for (const char* name : {"a", "b", "c"})
    model.register_module(name, trainer.shard(dense_layer()));
  trainer.engine().attach(model);
  EXPECT_THAT(trainer.engine().memory().recomputed, ElementsAre("a", "b"));
}

TEST_F(Training, RunningOutOfMemoryWhileBuildingIsExplainedOnce) {
  train::Trainer trainer(world(), flags, {Numbers(30)});
  const auto too_much = [] { return torch::empty({std::int64_t{1} << 58}); };
  const auto message_of = [](const std::function<void()>& action) -> std::string {
    try {
      action();
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  };
  const auto nested = message_of([&] { trainer.build([&] { return trainer.build(too_much); }); });
  const bool is_on_cpu = world().device_kind() == DeviceKind::kCpu;
  EXPECT_THAT(nested, testing::HasSubstr(is_on_cpu ? "still being built" : "the host's memory"));
  EXPECT_EQ(message_of([&] { trainer.build(too_much); }), nested);
}

TEST_F(Training, AWayOfFittingThatCannotHonourTheSettingsIsRefused) {
  flags.accumulate_by = "layer";
  train::Trainer trainer(world(), flags, {Numbers(30), Numbers(5)});
  const auto net = make_net(trainer);
  EXPECT_TRUE(
      refuses([&] { trainer.fit(*net, [&](const Batch& batch) { return squares(*net, batch); }); },
              {"--accumulate-by", "fit_by_layer"}));
  EXPECT_TRUE(refuses([&] { trainer.fit_manually(*net, [](Step&) {}); }, {"Callbacks::validate"}));
  EXPECT_TRUE(refuses([&] { trainer.evaluate([] {}); }, {"before fit"}));
}

}  // namespace
}  // namespace tandem::test
