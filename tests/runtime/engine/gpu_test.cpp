// What only real hardware can show.
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>

#include "device/memory_meter.h"
#include "nn/grouped_products.h"
#include "support/shared_folder.h"
#include "support/twins.h"
#include "tandem/checkpoints.h"
#include "tandem/collectives.h"
#include "tandem/models.h"
#include "tandem/nn.h"
#include "tandem/train/setup.h"

namespace tandem::test {
namespace {

class Gpu : public testing::Test {
 protected:
  void SetUp() override {
    if (world().device_kind() != DeviceKind::kCuda) GTEST_SKIP() << "needs a GPU";
  }
};

TEST_F(Gpu, AStepNeverMakesTheHostWait) {
  std::vector<std::pair<const char*, at::ScalarType>> cases = {
      {"tiny", torch::kFloat}, {"tiny", torch::kBFloat16}, {"tiny", torch::kFloat16}};
  const auto stack =
      torch::empty({2, 8, 8}, torch::dtype(torch::kBFloat16).device(device(world())));
  if (detail::has_grouped_kernel(stack, 1)) cases.emplace_back("tiny-moe", torch::kBFloat16);
  for (const auto& [preset, dtype] : cases) {
    Engine engine(world(), {.compute_dtype = dtype, .max_grad_norm = 1, .initial_loss_scale = 1});
    auto model = models::build_decoder(engine, models::find_model(preset).config, {.recompute = 2});
    auto optimizer = tandem::train::make_optimizer(engine, 0.1);
    const auto tokens = torch::randint(256, {2, 64}).to(engine.device());
    const auto step = [&] {
      engine.backward(model->losses(model->hidden({tokens})[0], tokens).sum(), 128);
      models::accumulate(engine, model,
                         {{tokens, tokens, torch::ones({tokens.size(0)}, engine.device())}});
      return engine.step(optimizer);
    };
    const double first = step().loss();
    const auto later = [&] {
      auto& state = c10::cuda::warning_state();
      const auto restore = c10::make_scope_exit(
          [&] { state.set_sync_debug_mode(c10::cuda::SyncDebugMode::L_DISABLED); });
      state.set_sync_debug_mode(c10::cuda::SyncDebugMode::L_ERROR);
      EXPECT_THROW(tokens.sum().item<int>(), c10::Error) << "the mode is on";
      step();
      return step();
    }();
    EXPECT_LT(later.loss(), first);
  }
}

TEST_F(Gpu, AHalfPrecisionWeightsGradientTakesNoMemory) {
  constexpr std::int64_t kWide = 2048;
  Engine engine(world(), {.compute_dtype = torch::kBFloat16});
  torch::nn::Module model;
  const auto layer = engine.shard(nn::Linear(kWide, kWide));
  model.register_module("layer", layer);
  engine.attach(model);
  const auto x = torch::ones({16, kWide}, torch::dtype(torch::kBFloat16).device(engine.device()));
  const auto accumulate = [&] { engine.backward(layer(x).sum() + layer(x).sum()); };
  accumulate();  // cuBLAS takes its workspace
  detail::MemoryMeter meter(engine.device());
  meter.take_peak();
  const auto before = meter.live();
  accumulate();
  EXPECT_LT(meter.take_peak() - before, kWide * kWide);
}

// The sequences are long enough for attention's backward to add in many blocks.
TEST_F(Gpu, DeterministicRunsAndAResumedOneGiveTheSameBits) {
  for (const auto dtype : {torch::kFloat, torch::kBFloat16}) {
    for (const auto layers : {models::Layers::kFused, models::Layers::kPlain}) {
      const auto train = [&](const SharedFolder& folder, std::int64_t last) {
        Engine engine(world(), {.compute_dtype = dtype, .max_grad_norm = 1, .deterministic = true});
        auto model = models::build_decoder(engine, models::find_model("tiny").config,
                                           {.recompute = 1, .layers = layers});
        auto optimizer = tandem::train::make_optimizer(engine, 0.1);
        Checkpoints checkpoints(world(), folder.path());
        checkpoints.track("model", engine);
        checkpoints.track("optimizer", optimizer);
        for (auto step = checkpoints.resume().value_or(0); step < last; ++step) {
          torch::manual_seed((100 * step) + world().rank());
          const auto tokens = torch::randint(256, {2, 2048}).to(engine.device());
          models::accumulate(engine, model,
                             {{tokens, tokens.roll(-1, 1), torch::ones({2}, engine.device())}});
          engine.step(optimizer);
        }
        checkpoints.save(last);
        return engine.parameters();
      };
      const auto first = train(SharedFolder(), 6);
      EXPECT_TRUE(identical(train(SharedFolder(), 6), first));
      const SharedFolder folder;
      EXPECT_FALSE(identical(train(folder, 3), first));
      EXPECT_TRUE(identical(train(folder, 6), first));
    }
  }
}

TEST_F(Gpu, DeterministicConvolutionsPoolingAndCrossEntropyRunAndGiveTheSameBits) {
  const auto train = [] {
    Twins twins(convolutions, {.engine = {.deterministic = true}});
    for (int step = 0; step < 3; ++step) {
      const auto images = on_images(*twins.sharded).contiguous(torch::MemoryFormat::ChannelsLast);
      const auto logits = torch::max_pool2d(images, 3, 2, 1).mean({2, 3});
      const auto labels = torch::arange(2, twins.engine.device());
      twins.engine.backward(
          torch::cross_entropy_loss(logits, labels, {}, at::Reduction::None).sum());
      twins.engine.step(*twins.optimizer);
    }
    return twins.engine.parameters();
  };
  EXPECT_TRUE(identical(train(), train()));
}

TEST_F(Gpu, FollowsTheCallerToAnotherStream) {
  Twins twins;
  twins.train(straight_through, 1);
  c10::cuda::device_synchronize();  // for the reference, which orders nothing itself
  {
    const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
    twins.train(straight_through, 2);
    c10::cuda::device_synchronize();
  }
  twins.train(straight_through, 1);
}

}  // namespace
}  // namespace tandem::test
