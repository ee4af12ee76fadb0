// The Trainer with FP8, offloading and a bf16 state.
#include "kernels/table.h"
#include "runtime/train/training.h"
#include "support/errors.h"
#include "tandem/collectives.h"
#include "tandem/fp8.h"
#include "tandem/models/costs.h"
#include "tandem/models/model_source.h"

namespace tandem::test::trainer_options {
namespace {

using testing::HasSubstr;
using testing::Not;

/// Units of one matrix each, which allows FP8.
std::shared_ptr<Net> attach_matrices(Engine& engine,
                                     const std::vector<std::vector<std::int64_t>>& shapes) {
  auto net = std::make_shared<Net>(&engine, false, engine.compute_dtype());
  for (const auto& shape : shapes) {
    const auto layer = make_layer([](LayerImpl& self, const Tensors& x) {
      return Tensors{nn::linear(x[0], self["weight"])};
    });
    allow_fp8({layer->add("weight", shape)});
    net->push(layer);
  }
  engine.attach(*net);
  return net;
}

TEST_F(Training, TheFlagsReachTheEngine) {
  const auto usual = train::engine_options(world(), flags);
  EXPECT_FALSE(usual.fp8);
  EXPECT_EQ(usual.fp8_min_width, EngineOptions().fp8_min_width);
  EXPECT_EQ(usual.offload, Offload::kNone);
  EXPECT_EQ(usual.state_dtype, at::kFloat);

  flags.dtype = "fp8";
  flags.fp8_min_width = 7;
  flags.offload = "optimizer";
  flags.state_dtype = "bf16";
  flags.seed = 9;
  const auto options = train::engine_options(world(), flags);
  EXPECT_TRUE(options.fp8);
  EXPECT_EQ(options.compute_dtype, at::kBFloat16);
  EXPECT_EQ(options.fp8_min_width, 7);
  EXPECT_EQ(options.offload, Offload::kOptimizer);
  EXPECT_EQ(options.state_dtype, at::kBFloat16);
  EXPECT_EQ(options.rounding_seed, 9);
  flags.offload = "all";
  EXPECT_TRUE(refuses([&] { train::engine_options(world(), flags); }, {"'all'", "optimizer"}));
}

TEST_F(Training, Fp8IsRefusedForAModelWithNoLayerThatAllowsIt) {
  if (!detail::kernels::has_fp8(device(world()))) GTEST_SKIP() << "this GPU has no FP8";
  flags.dtype = "fp8";
  train::Trainer trainer(world(), flags, {Numbers(30)});
  const auto net = make_net(trainer);
  const auto fit = [&] {
    trainer.fit_manually(*net, [](Step&) { ADD_FAILURE(); },
                         {.load_weights = [](Engine&) { ADD_FAILURE(); }});
  };
  EXPECT_TRUE(refuses(fit, {"--dtype is fp8", "no layer", "--dtype bf16"}));
}

TEST(DescribeRun, SaysHowManyLayersRunInFp8AndWhyTheOthersDoNot) {
  if (!detail::kernels::has_fp8(device(world()))) GTEST_SKIP() << "this GPU has no FP8";
  const auto described = [](bool fp8, std::int64_t min_width) {
    Engine engine(world(),
                  {.compute_dtype = at::kBFloat16, .fp8 = fp8, .fp8_min_width = min_width});
    const auto net = attach_matrices(engine, {{64, 64}, {16, 16}, {16, 32}, {72, 64}});
    return train::describe_run(world(), engine);
  };
  EXPECT_THAT(described(true, 64),
              HasSubstr("1 linear layer(s) run in FP8, and 3 stay in bf16: 2 too small to gain, by "
                        "--fp8-min-width 64; 1 with a width that is no multiple of 16\n"));
  EXPECT_THAT(described(true, 128),
              HasSubstr("no layer runs in FP8, so this is a run in bf16; all 4 stay in bf16"));
  EXPECT_THAT(described(false, 0), Not(HasSubstr("FP8")));
}

TEST(DescribeRun, GivesTheMemoryOfDeviceAndHostAsItIsAfterAStep) {
  Engine engine(world(), {.compute_dtype = at::kBFloat16, .offload = Offload::kOptimizer});
  const auto net = attach_matrices(engine, {{std::int64_t{1024} * world().size(), 256}});
  auto optimizer = train::make_optimizer(engine, 0);
  const auto at_start = train::describe_run(world(), engine);
  EXPECT_THAT(at_start, HasSubstr("activations: compute shards 0.5, gradients 1.0, root buffers"));
  EXPECT_THAT(at_start, testing::EndsWith("offload buffers 9.0\nMiB per rank in host memory: "
                                          "weights 1.0, optimizer state 2.0"));
  engine.backward(net->through(torch::ones({1, 256}).to(engine.device(), at::kBFloat16)).sum());
  engine.step(optimizer);
  EXPECT_EQ(engine.memory().offload_buffers, 9 << 20);
  EXPECT_EQ(train::describe_run(world(), engine), at_start);
}

TEST_F(Training, TooLittleHostMemoryIsRefusedBeforeTheModelIsBuilt) {
  auto config = models::find_model("llama3-70b").config;
  config.intermediate_size *= 256;
  const train::TrainerOptions options{.costs = models::decoder_costs(config, 128)};
  const auto start = [&] { const train::Trainer trainer(world(), flags, {Numbers(30)}, options); };
  start();
  flags.offload = "optimizer";
  EXPECT_TRUE(refuses(start, {"master weights and optimizer state", "host"}));
}

}  // namespace
}  // namespace tandem::test::trainer_options
