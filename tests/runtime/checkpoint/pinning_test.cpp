// On the CUDA doubles: which thread pins the memory for saves, when, and how much.
#include <torch/optim/adam.h>
#include <torch/optim/rmsprop.h>

#include <atomic>
#include <limits>
#include <stdexcept>
#include <thread>

#include "checkpoint/staging.h"
#include "doubles/device_model.h"
#include "runtime/checkpoint/no_room.h"
#include "support/errors.h"
#include "support/job.h"
#include "support/net.h"
#include "support/shared_folder.h"
#include "tandem/checkpoints.h"
#include "tandem/optim.h"

namespace tandem::test {
namespace {

using namespace std::chrono_literals;

constexpr std::int64_t kBlock = detail::Staging::kLargestBlock;
// Each of the model's two parameters has this much for each rank.
constexpr std::int64_t kSliceBytes = 5 << 20;
constexpr std::int64_t kSlack = 1 << 20;

bool eventually(const std::function<bool()>& condition) {
  for (int i = 0; i < 60'000 && !condition(); ++i) std::this_thread::sleep_for(1ms);
  return condition();
}

/// Stands in front of cudaHostAlloc.
struct Driver {
  bool allocate(std::int64_t bytes) {
    EXPECT_LE(bytes, kBlock);
    EXPECT_EQ(doubles::current_device(), device);
    ++calls;
    while (is_stuck) std::this_thread::sleep_for(1ms);
    if (calls > allowed) return false;
    (std::this_thread::get_id() == trainer ? by_trainer : ahead) += bytes;
    return true;
  }

  const std::thread::id trainer = std::this_thread::get_id();
  const int device = doubles::current_device();
  std::atomic<bool> is_stuck = false;
  std::atomic<int> allowed = std::numeric_limits<int>::max();
  std::atomic<int> calls = 0;
  std::atomic<std::int64_t> by_trainer = 0;
  std::atomic<std::int64_t> ahead = 0;
};

class Pinning : public testing::Test {
 protected:
  Pinning() : engine(world()), net(&engine, false, at::kFloat) {
    const auto elements = kSliceBytes / 4 * world().size();
    net.add("trained", {elements});
    net.add("frozen", {elements}).set_requires_grad(false);
    engine.attach(net);
    const auto lock = doubles::lock_model();
    doubles::host_alloc_hook() = std::bind_front(&Driver::allocate, driver);
  }
  ~Pinning() override {
    const auto lock = doubles::lock_model();
    doubles::host_alloc_hook() = nullptr;
  }

  /// Of this rank's slices of all parameters, and of `moments` for the trained one.
  std::int64_t needed(int moments) const {
    std::int64_t bytes = 0;
    for (const auto& parameter : engine.named_parameters())
      bytes += 4 * parameter.slice.numel() * (parameter.name == "trained" ? 1 + moments : 1);
    return bytes;
  }

  void step(torch::optim::Optimizer& optimizer) {
    engine.backward(net["trained"].sum());
    engine.step(optimizer);
  }

  void expect_all_pinned_ahead(torch::optim::Optimizer&& optimizer, int moments) {
    const SharedFolder own;
    driver->ahead = 0;
    {
      Checkpoints checkpoints(world(), own.path());
      checkpoints.track("model", engine);
      checkpoints.track("optimizer", optimizer);
      EXPECT_TRUE(eventually([&] { return driver->ahead > needed(moments); }));
      step(optimizer);
      checkpoints.save(1);
    }
    EXPECT_EQ(driver->by_trainer, 0);
    EXPECT_LT(driver->ahead, needed(moments) + kSlack);
  }

  SharedFolder folder;
  Engine engine;
  Net net;
  std::shared_ptr<Driver> driver = std::make_shared<Driver>();
};

TEST_F(Pinning, TheFirstSaveFindsRoomForStateThatDidNotExistYet) {
  namespace optim = torch::optim;
  const auto slices = engine.parameters();
  expect_all_pinned_ahead(AdamW(slices), 2);
  expect_all_pinned_ahead(SGD(slices), 0);
  expect_all_pinned_ahead(SGD(slices, {.momentum = 0.9}), 1);
  expect_all_pinned_ahead(optim::Adam(slices, optim::AdamOptions().amsgrad(true)), 3);
  expect_all_pinned_ahead(optim::RMSprop(slices, optim::RMSpropOptions().centered(true)), 2);
}

TEST_F(Pinning, CoversTheTensorsOfAnOptimizerOfYourOwn) {
  Checkpoints checkpoints(world(), folder.path());
  checkpoints.track("model", engine);
  for (const auto& parameter : engine.named_parameters())
    checkpoints.track(parameter.name, torch::zeros_like(parameter.slice), parameter);
  checkpoints.track("table", torch::zeros({kSliceBytes}, at::kByte));
  EXPECT_TRUE(eventually([&] { return driver->ahead > (2 * needed(0)) + kSliceBytes; }));
  checkpoints.save(1);
  EXPECT_EQ(driver->by_trainer, 0);
}

TEST_F(Pinning, LeavesOutWhatIsOffloaded) {
  const auto hook = [](std::function<bool(std::int64_t)> function) {
    const auto lock = doubles::lock_model();
    doubles::host_alloc_hook() = std::move(function);
  };
  hook(nullptr);
  Engine offloaded(world(), {.offload = Offload::kOptimizer});
  Net other(&offloaded, false, at::kFloat);
  other.add("trained", {kSliceBytes / 4 * world().size()});
  offloaded.attach(other);
  AdamW optimizer(offloaded.parameters());
  offloaded.backward(other["trained"].sum());
  offloaded.step(optimizer);
  hook(std::bind_front(&Driver::allocate, driver));

  Checkpoints checkpoints(world(), folder.path());
  checkpoints.track("model", offloaded);
  checkpoints.track("optimizer", optimizer);
  EXPECT_TRUE(eventually([&] { return driver->ahead > 0; }));
  checkpoints.save(1);
  checkpoints.wait();
  EXPECT_LT(driver->ahead + driver->by_trainer, kSlack);
}

TEST_F(Pinning, IsLeftOutUntilAJobShowsThatItSaves) {
  AdamW optimizer(engine.parameters());
  {
    Checkpoints never_saves(world(), folder.path() / "a", {.pin_ahead = false});
    never_saves.track("model", engine);
    never_saves.track("optimizer", optimizer);
    Checkpoints only_loads(world(), folder.path() / "b");
    only_loads.track("model", engine);
    only_loads.resume({.weights_only = true});

    Checkpoints saves_weights(world(), folder.path() / "c");
    saves_weights.track("model", engine);
    saves_weights.stop_requested();
    EXPECT_TRUE(eventually([&] { return driver->ahead > needed(0); }));
    saves_weights.save(1);
  }
  EXPECT_EQ(driver->by_trainer, 0);
  EXPECT_LT(driver->ahead, needed(0) + kSlack);
}

TEST_F(Pinning, ARankThatCannotPinSavesTheSameBytesAndALaterSaveTriesAgain) {
  AdamW optimizer(engine.parameters());
  step(optimizer);
  const auto save = [&](const std::string& name) {
    auto checkpoints = std::make_unique<Checkpoints>(world(), folder.path() / name,
                                                     CheckpointOptions{.pin_ahead = false});
    checkpoints->track("model", engine);
    checkpoints->track("optimizer", optimizer);
    checkpoints->save(1);
    checkpoints->wait();
    return checkpoints;
  };
  save("usual");
  const bool is_short = world().rank() == 0;  // its share is more than one block
  for (const int blocks : {0, 1}) {
    if (is_short) driver->allowed = driver->calls + blocks;
    const auto name = std::to_string(blocks);
    const auto checkpoints = save(name);
    EXPECT_TRUE(own_part(folder.path() / name) == own_part(folder.path() / "usual")) << blocks;

    driver->allowed = std::numeric_limits<int>::max();
    driver->by_trainer = 0;
    checkpoints->save(2);
    EXPECT_EQ(driver->by_trainer > 0, is_short);
    EXPECT_EQ(checkpoints->resume(), 2);
  }
}

TEST_F(Pinning, TakesNothingThatTheHostDoesNotHave) {
  const NoRoom no_room(/*kibibytes_per_rank=*/8 << 10);
  AdamW optimizer(engine.parameters());
  Checkpoints checkpoints(world(), folder.path());
  checkpoints.track("model", engine);
  checkpoints.track("optimizer", optimizer);
  step(optimizer);
  checkpoints.save(1);
  EXPECT_EQ(driver->ahead, 0);
  EXPECT_LT(driver->by_trainer, kSliceBytes);
}

TEST_F(Pinning, HoldsBackNeitherTrainingNorAnException) {
  driver->is_stuck = true;
  AdamW optimizer(engine.parameters());
  const auto fail = [&] {
    Checkpoints checkpoints(world(), folder.path());
    checkpoints.track("model", engine);
    checkpoints.track("optimizer", optimizer);
    EXPECT_TRUE(eventually([&] { return driver->calls > 0; }));
    checkpoints.track("table", torch::zeros({3}));
    step(optimizer);
    checkpoints.stop_requested();
    throw std::runtime_error("the cause");
  };
  EXPECT_TRUE(refuses<std::runtime_error>(fail, {"the cause"}));
  driver->is_stuck = false;
}

}  // namespace
}  // namespace tandem::test
