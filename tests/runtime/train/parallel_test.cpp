// The Trainer with experts, split sequences and Muon.
#include <torch/utils.h>

#include "runtime/train/training.h"
#include "support/errors.h"
#include "tandem/models/costs.h"
#include "tandem/muon.h"
#include "tandem/train/decoder_run.h"
#include "train/description.h"

namespace tandem::test::trainer_parallel {
namespace {

using testing::HasSubstr;

/// Rows of a length that no number of ranks above 1 divides.
class Rows final : public Dataset {
 public:
  static constexpr std::int64_t kLength = 5;

  std::int64_t size() const override { return 30; }
  std::vector<Field> fields() const override { return {{"rows", {kLength, kWidth}}}; }
  void read(std::int64_t index, const Sample& sample) const override {
    sample["rows"].copy_(
        (torch::arange(kLength * kWidth) * (index + 1)).sin().view({kLength, kWidth}));
  }
};

train::Data rows_data() {
  return {.training = Rows(), .validation = Rows(), .loader = {.split_padding = {{"rows", 9}}}};
}

/// [samples, positions]
Tensor by_position(const Net& net, const Batch& batch) {
  const auto& rows = batch["rows"];
  return net.through(rows.flatten(0, 1)).square().mean(1).view({rows.size(0), -1});
}

TEST_F(Training, LossesAndMetricsByPositionLeaveOutThePaddingOfSplitSequences) {
  flags.micro_batch = 5;
  const auto results = [&](int context_size, const char* accumulate_by) {
    flags.out = folder.path() / detail::concat(context_size, accumulate_by, world().size());
    flags.context_size = context_size;
    flags.accumulate_by = accumulate_by;
    flags.no_save = true;
    train::Trainer trainer(world(), flags, rows_data());
    const auto net = make_net(trainer);
    double samples = 0;
    const auto loss = [&](const std::vector<Batch>& batches) {
      Tensors losses;
      for (const auto& batch : batches) losses.push_back(by_position(*net, batch));
      trainer.record("root", torch::cat(losses).sqrt());
      return torch::cat(losses);
    };
    const auto note = [&](const train::StepMetrics& metrics) {
      samples = metrics.items_per_s * metrics.step_ms / 1000;
    };
    trainer.fit_by_layer(*net, loss, {.on_report = note});
    EXPECT_NEAR(samples, 12, 1e-6);
    std::vector<double> all;
    for (const auto* key : {"loss", "grad_norm", "root", "val_loss", "val_root"})
      std::ranges::copy(written(key), std::back_inserter(all));
    return all;
  };
  const auto whole = results(1, "batch");
  ASSERT_EQ(whole.size(), 14);
  for (int size = 2; size <= world().size(); ++size) {
    if (world().size() % size != 0) continue;
    for (const auto* accumulate_by : {"batch", "layer"})
      EXPECT_THAT(results(size, accumulate_by),
                  testing::Pointwise(testing::DoubleNear(1e-5), whole));
  }
}

TEST_F(Training, ALossForAWholeSampleIsRefusedOnSplitSequences) {
  if (world().size() == 1) GTEST_SKIP() << "nothing is split";
  flags.context_size = world().size();
  train::Trainer trainer(world(), flags, rows_data());
  const auto net = make_net(trainer);
  const auto loss = [&](const Batch& batch) { return batch["rows"].sum({1, 2}); };
  EXPECT_TRUE(refuses([&] { trainer.fit(*net, loss); }, {"[12]", "split sequence", "weights"}));
}

TEST_F(Training, TheFlagGivesAProgramMuonAndARunKeepsItsOptimizer) {
  const auto run = [&](const train::Callbacks& callbacks = {}) {
    train::Trainer trainer(world(), flags, {Numbers(30)});
    const auto net = make_net(trainer);
    trainer.fit(
        *net, [&](const Batch& batch) { return net->through(batch["row"]).square(); }, callbacks);
  };
  flags.weight_decay = 0.5;
  const auto own_muon = [](Engine& engine) {
    return std::make_shared<Muon>(engine, MuonOptions{.weight_decay = 0.5});
  };
  flags.out = folder.path() / "own";
  run({.optimizer = own_muon});
  const auto expected = written("loss");

  flags.out = folder.path() / "adamw";
  run();
  EXPECT_NE(written("loss"), expected);
  flags.optimizer = "muon";
  flags.allow_changes = true;
  const auto start = [&] { const train::Trainer trainer(world(), flags, {Numbers(30)}); };
  EXPECT_TRUE(refuses(start, {"--optimizer is muon", "Resume with --optimizer adamw"}));

  flags.out = folder.path() / "muon";
  EXPECT_TRUE(refuses([&] { run({.optimizer = own_muon}); }, {"--optimizer", "has its own"}));
  run();
  EXPECT_EQ(written("loss"), expected);
  flags.optimizer = "adamw";
  EXPECT_TRUE(refuses(start, {"Resume with --optimizer muon"}));
  flags.eval_only = true;
  start();
}

TEST_F(Training, AProgramsOwnOptimizerSettingStaysItsOwn) {
  const auto run = [&](const char* name) {
    train::Trainer trainer(world(), flags, {Numbers(30)}, {.settings = {{"--optimizer", name}}});
    const auto net = make_net(trainer);
    const auto own = [](Engine& engine) { return std::make_shared<AdamW>(engine.parameters()); };
    trainer.fit(*net, [&](const Batch& batch) { return net->through(batch["row"]).square(); },
                {.optimizer = own});
  };
  run("lion");
  flags.steps = 5;
  EXPECT_TRUE(refuses([&] { run("sgd"); }, {"--optimizer was 'lion' and is now 'sgd'"}));
  run("lion");
  EXPECT_EQ(written("loss").size(), 5);
}

TEST_F(Training, MuonNeedsHostMemoryForOneMomentOfEachMatrix) {
  auto config = models::find_model("llama3-70b").config;
  config.intermediate_size *= 256;
  flags.offload = "optimizer";
  const auto needed = [&](const char* optimizer) {
    flags.optimizer = optimizer;
    try {
      const train::Trainer trainer(world(), flags, {Numbers(30)},
                                   {.costs = models::decoder_costs(config, 128)});
    } catch (const Error& error) {
      const std::string message = error.what();
      return std::stod(message.substr(message.find(" needs ") + 7));
    }
    return 0.0;
  };
  // Nearly all of this model is matrices, and the master weights come on top.
  EXPECT_NEAR(needed("muon") / needed("adamw"), 2.0 / 3, 1e-3);
}

TEST(DescribeMuon, CountsOneMomentForAMatrixAndTwoForAnEmbedding) {
  Engine engine(world(), {.compute_dtype = at::kFloat});
  Net net(&engine, false, at::kFloat);
  for (const bool is_embedding : {false, true}) {
    const auto layer = make_layer({});
    const auto weight = layer->add("weight", {std::int64_t{1024} * world().size(), 256});
    if (is_embedding) mark_embedding(weight);
    net.push(layer);
  }
  engine.attach(net);
  const Muon muon(engine);
  EXPECT_THAT(detail::describe_run(world(), engine, {.optimizer = &muon}),
              HasSubstr("gradients 2.0, optimizer state 3.0,"));
}

TEST(DecoderFlags, ThoseThatCannotApplyAreRefused) {
  const auto dense = models::find_model("tiny").config;
  const auto sparse = models::find_model("tiny-moe").config;
  const auto with = [](const train::Flags& flags, const models::DecoderConfig& config) {
    return [=] { train::decoder_config(world(), flags, config); };
  };
  EXPECT_TRUE(refuses(with({.expert_size = 2}, dense), {"--expert-size", "dense"}));
  EXPECT_TRUE(refuses(with({.aux_loss = 0.1}, dense), {"--aux-loss", "dense"}));
  EXPECT_TRUE(refuses(with({.export_experts = "stacked"}, dense), {"--export-experts", "dense"}));
  EXPECT_TRUE(refuses(with({.expert_size = 5}, sparse), {"5"}));
  EXPECT_TRUE(refuses(with({.shard_size = 1, .expert_size = 2}, sparse), {"2"}));
  EXPECT_TRUE(refuses(with({.context_size = 5}, dense), {"5"}));
  EXPECT_EQ(train::decoder_config(world(), {.aux_loss = 0}, dense), dense);
  EXPECT_EQ(train::decoder_config(world(), {}, sparse), sparse);
  EXPECT_EQ(train::decoder_config(world(), {.aux_loss = 0.25}, sparse).router_aux_loss_coef, 0.25);
}

}  // namespace
}  // namespace tandem::test::trainer_parallel
