#include <utility>
#include <vector>

#include "data.h"
#include "inference.h"
#include "setup.h"
#include "training/setup.h"
#include "training/start.h"

namespace llama {
namespace {

int train(const Flags& flags) {
  ModelSource source = find_model(flags.model);
  tandem::World world(MPI_COMM_WORLD, flags.world);
  Data data = open_data(world, flags, source);
  if (data.is_text) {
    source.use_byte_tokens();
  } else if (!flags.eval_only || !flags.out.empty() || !source.weights) {
    source.use_tokens_of(data.token_folders);  // but not for weights that are only evaluated
  }
  training::Run run(world, flags, run_options(source, flags));

  tandem::Engine engine(world, training::engine_options(world, flags));
  Llama model = build_sharded(engine, source.config, flags.seed, flags.recompute,
                              flags.plain_layers ? Layers::kPlain : Layers::kFused);
  tandem::AdamW optimizer = training::make_optimizer(engine, flags.weight_decay);
  if (!run.resume(engine, optimizer, data.training)) load_weights(engine, source);
  if (flags.plain_layers && !flags.eval_only)
    run.report().say(
        "with --plain-layers that holds for the update; the layers run libtorch's kernels");

  training::Run::Validate validate;
  if (auto* loader = data.validation ? &*data.validation : nullptr) {
    validate = [&, loader] {
      return training::Metrics{{"val_loss", validation_loss(world, model, *loader)}};
    };
  }
  const auto accumulate_step = [&](tandem::Step& step) {
    std::vector<MicroBatch> together;
    const auto count = flags.accumulate_by == "layer" ? step.size() : 1;
    for (auto& batch : step) {
      together.push_back({batch["tokens"], batch["targets"], batch.weights()});
      if (std::ssize(together) == count) accumulate(engine, model, std::exchange(together, {}));
    }
  };
  const int status = run.train(accumulate_step, validate);
  if (status == 0 && data.is_text && !flags.eval_only)
    run.report().say("sample:\n" + generate(model, engine.device(), flags.seq_len, 240));
  return status;
}

}  // namespace
}  // namespace llama

int main(int argc, char** argv) {
  return training::start(argc, argv, llama::parse_flags, llama::train);
}
