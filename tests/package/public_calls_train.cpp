// Every public call of tandem::train and tandem::train_vision, and those for metrics. Like
// public_calls.cpp, it is compiled and linked, but never run.
#include <tandem/collectives.h>
#include <tandem/metrics.h>
#include <tandem/token_dataset.h>
#include <tandem/train.h>
#include <tandem/train/image_data.h>
#include <tandem/train/token_data.h>

namespace train_calls {
namespace {

namespace train = tandem::train;

template <typename... Results>
void keep(const Results&... /*results*/) {}

void call_flags(train::FlagParser& parser, train::Flags& flags) {
  keep(train::parse_number("--n", "1", 0, 1), train::parse_count_or_all("--n", "all", 0));
  keep(train::parse_size("--n", "1GB"), train::parse_device("cpu"));
  parser.add("--any", [](const std::string&) {}, "TEXT", "");
  parser.toggle("--on", flags.no_save, "");
  parser.toggle("--call", [] {}, "");
  parser.text("--text", flags.out, "");
  parser.path("--path", flags.out, "");
  parser.choice("--choice", flags.dtype, {"fp32"}, "");
  parser.number("--number", flags.shard_size, 0, 1, "");
  parser.count("--count", flags.steps, 0, "");
  parser.real("--real", flags.clip, "");
  parser.require("--path");
  parser.check([] {});
  parser.add_missing([] {});
  train::add_flags(parser, flags);
  train::add_accumulation_flag(parser, flags);
  keep(parser.parse(0, nullptr), parser.was_given("--on"), parser.was_typed("--on"), parser.help(),
       flags.resumes());
}

void call_data(tandem::World& world, train::FlagParser& parser, const train::Flags& flags) {
  train::TokenFlags tokens;
  train::ImageFlags images;
  train::add_flags(parser, tokens);
  train::add_flags(parser, images);
  tandem::models::ModelSource model;
  keep(train::open_token_data(world, flags, tokens, 256));
  keep(train::make_loaders(world, flags, train::open_token_data(world, flags, tokens, model)));
  keep(train::classifier_json(train::open_image_data(world, flags, images), "resnet8"));
}

void call_metrics(tandem::World& world, const train::Flags& flags, const at::Tensor& one) {
  keep(tandem::all_gather(world, one), tandem::sum_metrics(world, {{"one", one}})["one"]);
  train::Meter meter(world);
  meter.add_mean("mean", one, one);
  meter.add_count("count", one);
  const train::LearningRate rate(flags);
  train::StepMetrics line{.step = 1, .lr = rate.at(1), .own = meter.take()()};
  train::measure_memory(world, line);
  train::Report report(world.rank(), {.folder = flags.out});
  report.start_after(0);
  report.say(rate.describe());
  report.add(line);
  report.add_validation(1, line.own);
  report.sync();
}

void call_parts(tandem::World& world, const train::Flags& flags, torch::nn::Module& model) {
  train::check_outputs(world, flags, {});
  tandem::Engine engine(world, train::engine_options(world, flags));
  auto optimizer = train::make_optimizer(engine, 0.1);
  train::Ema ema(engine, model);
  tandem::Checkpoints checkpoints(world, "checkpoints");
  ema.track(checkpoints);
  ema.update(engine.step(optimizer));
  ema.with_average([] {});
  ema.swap();
  keep(ema.updates(), ema.bytes(), train::describe_run(world, engine), train::dtype_named("bf16"));
}

int call_trainer(tandem::World& world, const train::Flags& flags, const at::Tensor& one) {
  const tandem::TokenDataset text("text", {});
  train::Trainer trainer(world, flags, {text, std::make_shared<tandem::TokenDataset>(text)});
  const auto model = trainer.shard(torch::nn::Linear(1, 1));
  trainer.record("values", one);
  trainer.record("value", trainer.build([] { return 1.0; }));
  trainer.record_count("count", one);
  trainer.evaluate([] {});
  trainer.stop();
  trainer.say("text");
  keep(trainer.engine(), trainer.flags(), trainer.step());
  call_parts(world, flags, *model);
  trainer.fit(*model, [&](const tandem::Batch&) { return train::summed(one, one); });
  trainer.fit_by_layer(*model, [&](const std::vector<tandem::Batch>& batches) {
    return batches.empty() ? train::Loss(one, one) : train::Loss(tandem::nn::DeferredLoss(), one);
  });
  return trainer.fit_manually(*model, [](tandem::Step&) {});
}

}  // namespace

int call_all(int argc, char** argv, const at::Tensor& one) {
  train::Flags flags;
  train::FlagParser parser("program");
  call_flags(parser, flags);
  return train::start(argc, argv, parser, flags, [&](tandem::World& world) {
    call_data(world, parser, flags);
    call_metrics(world, flags, one);
    return call_trainer(world, flags, one);
  });
}

}  // namespace train_calls
