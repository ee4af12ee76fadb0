// How long training waits for a data source that costs 70% of a step.
#include <torch/types.h>

#include <chrono>
#include <ctime>
#include <iomanip>
#include <iostream>
#include <thread>
#include <vector>

#include "tandem/data_loader.h"
#include "tandem/engine.h"
#include "tandem/models/decoder.h"
#include "tandem/train/setup.h"

namespace loader_wait {
namespace {

namespace models = tandem::models;
using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr std::int64_t kSequences = 8;  // per rank
constexpr std::int64_t kLength = 128;
constexpr std::int64_t kSteps = 60;

Seconds time_on_core() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

/// Takes `cost` for each sample: asleep, like a slow disk, or busy, like a decoder.
class CostlySource final : public tandem::Dataset {
 public:
  CostlySource(Seconds cost, bool busy) : cost_(cost), busy_(busy) {}

  std::int64_t size() const override { return 1 << 30; }
  std::vector<tandem::Field> fields() const override {
    return {{"tokens", {kLength}, torch::kLong}};
  }
  void read(std::int64_t index, const tandem::Sample& sample) const override {
    const auto start = time_on_core();
    sample["tokens"].copy_((torch::arange(kLength) + index) % 256);
    if (!busy_) std::this_thread::sleep_for(cost_);
    while (busy_ && time_on_core() - start < cost_) {
    }
  }

 private:
  Seconds cost_;
  bool busy_;
};

void measure(tandem::World& world) {
  tandem::Engine engine(world);
  auto model = models::build_decoder(engine, models::find_model("tiny").config);
  auto optimizer = tandem::train::make_optimizer(engine, 0.1);

  const auto train = [&](const char* name, const CostlySource& source, int workers) {
    tandem::DataLoader loader(
        world, source,
        {.global_batch = kSequences * world.size(), .workers = workers, .steps = kSteps});
    const auto start = Clock::now();
    for (auto& step : loader) {
      for (auto& batch : step)
        models::accumulate(engine, model, {{batch["tokens"], batch["tokens"], batch.weights()}});
      engine.step(optimizer).loss();
    }
    const Seconds total = Clock::now() - start;
    if (world.rank() == 0) {
      std::cout << std::fixed << std::setprecision(1) << std::left << std::setw(22) << name
                << std::right << std::setw(8) << workers << std::setw(9)
                << 1000 * total.count() / kSteps << std::setw(8)
                << 100 * loader.wait_seconds() / total.count() << "%\n";
    }
    return total / kSteps;
  };

  if (world.rank() == 0) std::cout << "source                 workers  step ms  waiting\n";
  train("free (warm-up)", {Seconds(0), false}, 1);
  const Seconds cost = 0.7 * train("free", {Seconds(0), false}, 1) / kSequences;
  for (const int workers : {0, 1}) {
    train("70% of a step, asleep", {cost, false}, workers);
    train("70% of a step, busy", {cost, true}, workers);
  }
}

}  // namespace

int run(int argc, char** argv) {
  return tandem::run(argc, argv, [&] {
    tandem::World world(argc, argv, {.threads = 1});
    measure(world);
    return 0;
  });
}

}  // namespace loader_wait
