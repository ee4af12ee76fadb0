#include <chrono>

#include "inference.h"
#include "learning_rate.h"
#include "setup.h"

namespace llama {
namespace {

using Clock = std::chrono::steady_clock;

void train(const Flags& flags) {
  const ModelSource source = find_model(flags.model);
  const LearningRate learning_rate(flags, source.config.hidden_size);

  tandem::World world(MPI_COMM_WORLD, flags.world);
  Data data = open_data(world, flags, source.config);
  Report report(world.rank() == 0, flags.out, flags.steps);
  tandem::Engine engine(world, engine_options(world, flags));
  Llama model = build_sharded(engine, source, flags);
  tandem::AdamW optimizer = make_optimizer(engine, flags.weight_decay);

  report.say(describe_run(world, engine));

  std::int64_t number = 0;
  for (auto& step : data.training) {
    const auto start = Clock::now();
    const double waited = data.training.wait_seconds();
    const double lr = learning_rate.at(++number);
    for (auto& group : optimizer.param_groups()) group.options().set_lr(lr);

    for (auto& batch : step) {
      const auto& targets = batch["targets"];
      const auto loss = token_losses(model(batch["tokens"]), targets).sum();
      engine.backward(loss, static_cast<double>(targets.numel()));
    }
    const tandem::StepStats stats = engine.step(optimizer);

    StepMetrics metrics{number, stats.loss(), stats.grad_norm(), lr, stats.skipped()};
    measure_memory(world, metrics);  // on a GPU this also waits for the update
    metrics.step_ms = std::chrono::duration<double, std::milli>(Clock::now() - start).count();
    metrics.data_wait_ms = 1000 * (data.training.wait_seconds() - waited);
    metrics.tokens_per_s = 1000 * static_cast<double>(data.tokens_per_step) / metrics.step_ms;
    const bool due =
        number == flags.steps || (flags.eval_every > 0 && number % flags.eval_every == 0);
    if (data.validation && due) metrics.val_loss = validation_loss(world, model, *data.validation);
    report.add(metrics);
  }
  if (data.is_text) report.show_sample(generate(model, engine.device(), flags.seq_len, 240));
}

}  // namespace
}  // namespace llama

int main(int argc, char** argv) {
  return tandem::run(argc, argv, [&] {
    if (const auto flags = llama::parse_flags(argc, argv)) llama::train(*flags);
    return 0;
  });
}
