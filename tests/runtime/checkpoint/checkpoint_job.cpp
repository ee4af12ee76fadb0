// usage: FOLDER STEPS [FAULT]
// Resumes, saves that step again, and trains to STEPS, saving every fifth. In step 3 the last rank
// commits the fault. The end-to-end tests check what is left on the disk, and how the job ends.
#include <csignal>
#include <iomanip>
#include <iostream>
#include <string>

#include "support/job.h"
#include "support/own_adam.h"
#include "support/trainer.h"
#include "tandem/weights.h"

namespace tandem::test {
namespace {

World* the_world = nullptr;

int train(const std::filesystem::path& folder, std::int64_t steps, const std::string& fault) {
  TrainerOptions options{.dropout = fault == "dropout" ? 0.3 : 0,
                         .checkpoints = {.keep = 0, .stop_on_signal = fault != "no-handler"}};
  options.loader.steps = steps;
  options.adapts = fault == "adapter";
  if (fault == "own-optimizer") {
    options.optimizer = [](const Tensors& slices) {
      return std::make_unique<OwnAdam>(slices, torch::optim::AdamOptions(0.01).eps(1e-4));
    };
  }
  Trainer trainer(fault == "own-folder" ? folder / std::to_string(world().rank()) : folder,
                  options);
  auto& checkpoints = trainer.checkpoints;
  if (const auto step = checkpoints.resume()) checkpoints.save(*step);

  const auto strikes = [&](const char* name, int done) {
    return fault == name && trainer.steps == done && is_last_rank();
  };
  trainer.between_micro_batches = [&] {
    if (strikes("signal-in-step", 2) || strikes("no-handler", 2)) std::raise(SIGUSR1);
  };
  int status = 0;
  trainer.train([&] {
    std::cout << detail::concat("step ", trainer.steps, " sum ", std::setprecision(17),
                                trainer.loss_sum, " ids ", trainer.ids, "\n")
              << std::flush;
    trainer.evaluate();
    if (strikes("signal-in-eval", 3)) std::raise(SIGUSR1);
    trainer.evaluate();
    const bool stops = checkpoints.stop_requested();
    if (stops || trainer.steps % 5 == 0 || strikes("lone-save", 3)) checkpoints.save(trainer.steps);
    if (strikes("throw-in-save", 5)) throw std::runtime_error("the first cause");
    if (stops) status = kPreemptedStatus;
    return !stops;
  });
  if (fault == "lone-export" && world().rank() == 0)
    export_weights(trainer.engine, folder / "export");
  return status;
}

}  // namespace

World& world() { return *the_world; }

}  // namespace tandem::test

int main(int argc, char** argv) {
  return tandem::run(argc, argv, [&] {
    if (argc < 3) return 2;
    const char* timeout = std::getenv("TANDEM_TEST_TIMEOUT");
    tandem::World world(
        argc, argv,
        {.device = tandem::DeviceKind::kCpu,
         .threads = 1,
         .timeout = std::chrono::seconds(timeout != nullptr ? std::stoi(timeout) : 600)});
    tandem::test::the_world = &world;
    return tandem::test::train(argv[1], std::stoi(argv[2]), argc > 3 ? argv[3] : "");
  });
}
