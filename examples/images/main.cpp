#include <torch/utils.h>

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "data.h"
#include "resnet.h"
#include "tandem/collectives.h"
#include "training/run.h"
#include "training/setup.h"
#include "training/start.h"

namespace images {
namespace {

training::RunOptions run_options(const Config& config, const Task& task) {
  const nlohmann::ordered_json description = {
      {"model", config.name},    {"channels", task.channels},   {"resize", task.resize},
      {"crop", task.image_size}, {"mean", task.normalize.mean}, {"std", task.normalize.std},
      {"classes", task.classes}};
  // A folder's name need not be UTF-8.
  const auto text = description.dump(2, ' ', false, nlohmann::json::error_handler_t::replace);
  return {.items = "images",
          .default_lr = 0.16 / static_cast<double>(config.width),
          .settings = {{"model", config.name}, {"image size", std::to_string(task.image_size)}},
          .files = {{"classifier.json", text + '\n'}}};
}

torch::Tensor summed_loss(const torch::Tensor& logits, const tandem::Batch& batch) {
  const auto losses =
      torch::cross_entropy_loss(logits.to(torch::kFloat), batch["label"], {}, at::Reduction::None);
  return losses.dot(batch.weights());
}

training::Metrics evaluate(tandem::World& world, const tandem::Engine& engine, ResNet& model,
                           tandem::DataLoader& loader) {
  const torch::NoGradGuard no_grad;
  // Each rank has its own batch statistics, and an image's class must not depend on who gets it.
  for (const auto& buffer : model->buffers()) {
    if (buffer.is_floating_point()) tandem::all_reduce(world, buffer, tandem::ReduceOp::kMean);
  }
  model->eval();
  const auto sums = torch::zeros({3}, torch::device(engine.device()).dtype(torch::kDouble));
  loader.seek(0);
  for (auto& step : loader) {
    for (auto& batch : step) {
      const auto logits = model(batch["image"].to(engine.compute_dtype()));
      const auto right = logits.argmax(1).eq(batch["label"]) * batch.weights();
      sums.add_(torch::stack({summed_loss(logits, batch), right.sum(), batch.weights().sum()}));
    }
  }
  model->train();
  tandem::all_reduce(world, sums);
  return {{"val_loss", (sums[0] / sums[2]).item<double>()},
          {"val_accuracy", (sums[1] / sums[2]).item<double>()},
          {"val_samples", sums[2].item<std::int64_t>()}};
}

int train(Flags flags) {
  tandem::World world(MPI_COMM_WORLD, flags.world);
  Data data = open_data(world, flags);
  flags.steps = data.steps;
  const Task& task = data.task;
  const Config config =
      find_config(flags.model, task.image_size, task.channels, std::ssize(task.classes));
  training::Run run(world, flags, run_options(config, task));
  run.report().say(data.summary);

  tandem::Engine engine(world, training::engine_options(world, flags));
  torch::manual_seed(flags.seed);
  ResNet model(config, [&](Block block, std::int64_t number) {
    return torch::nn::AnyModule(
        engine.shard(std::move(block), {.recompute = number < flags.recompute}));
  });
  engine.attach(*model);
  tandem::AdamW optimizer = training::make_optimizer(engine, flags.weight_decay);
  run.resume(engine, optimizer, data.training);

  training::Run::Validate validate;
  if (auto* loader = data.validation ? &*data.validation : nullptr) {
    validate = [&, loader] { return evaluate(world, engine, model, *loader); };
  }
  const auto accumulate = [&](tandem::Step& step) {
    for (auto& batch : step) {
      const auto logits = model(batch["image"].to(engine.compute_dtype()));
      engine.backward(summed_loss(logits, batch), batch.weights().sum());
    }
  };
  return run.train(accumulate, validate);
}

}  // namespace
}  // namespace images

int main(int argc, char** argv) {
  return training::start(argc, argv, images::parse_flags, images::train);
}
