#include "setup.h"

#include <torch/utils.h>

#include <algorithm>
#include <string>

#include "cost.h"
#include "tandem/nn.h"
#include "tandem/weights.h"

namespace llama {

training::RunOptions run_options(const ModelSource& source, const Flags& flags) {
  auto settings = source.identity();
  if (!flags.eval_only) settings["sequence length"] = std::to_string(flags.seq_len);
  return {.items = "tokens",
          .flops_per_item = flops_per_token(source.config, flags.seq_len),
          .default_lr = std::min(3e-3, 0.4 / static_cast<double>(source.config.hidden_size)),
          .settings = settings,
          .files = source.files,
          .inputs = {flags.model, flags.data, flags.val_data}};
}

Llama build_sharded(tandem::Engine& engine, const Config& config, std::int64_t seed,
                    std::int64_t recompute, Layers layers) {
  torch::manual_seed(seed);
  const auto place = [&](Block block, std::int64_t number) {
    return torch::nn::AnyModule(engine.shard(std::move(block), {.recompute = number < recompute}));
  };
  Llama model(config, engine.device(), place, layers);
  engine.attach(*model);
  return model;
}

void accumulate(tandem::Engine& engine, Llama& model, const std::vector<MicroBatch>& batches) {
  std::vector<Tensor> hidden(batches.size());
  std::ranges::transform(batches, hidden.begin(), &MicroBatch::tokens);
  hidden = model->hidden(hidden);
  tandem::nn::DeferredLoss loss;
  const auto count = torch::zeros({}, batches.front().weights.options().dtype(torch::kDouble));
  for (std::size_t i = 0; i < batches.size(); ++i) {
    const auto states = std::move(hidden[i]);
    const auto& targets = batches[i].targets;
    const auto weights = batches[i].weights.unsqueeze(1);
    if (model->kind == Layers::kFused) {
      loss.add_cross_entropy(states, {model->lm_head->weight}, targets, weights);
    } else {
      loss.add((model->losses(states, targets) * weights).sum());
    }
    count.add_((counted(targets) * weights).sum());
  }
  loss.backward(engine, count);
}

void load_weights(tandem::Engine& engine, const ModelSource& source) {
  // Older files store the rotary table, which follows from the configuration.
  const auto is_table = [](const std::string& name) {
    return name.ends_with("rotary_emb.inv_freq");
  };
  if (source.weights) tandem::import_weights(engine, *source.weights, {.ignore = is_table});
}

}  // namespace llama
