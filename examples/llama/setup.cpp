#include "setup.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <torch/utils.h>

#include <algorithm>
#include <iomanip>
#include <tuple>

#include "tandem/collectives.h"
#include "tandem/token_dataset.h"
#include "tandem/weights.h"

namespace llama {

Data open_data(tandem::World& world, const Flags& flags, const Config& config) {
  const tandem::TokenOptions tokens{.seq_len = flags.seq_len, .vocab_size = config.vocab_size};
  tandem::TokenDataset training(flags.data, tokens);
  std::optional<tandem::TokenDataset> validation;
  if (!flags.val_data.empty()) {
    validation.emplace(flags.val_data, tokens);
  } else if (flags.val_fraction > 0) {
    std::tie(training, validation) = training.split(flags.val_fraction);
  }

  const std::int64_t ranks = world.size();
  const std::int64_t batch = flags.global_batch.value_or((24 + ranks - 1) / ranks * ranks);
  tandem::LoaderOptions options{.global_batch = batch,
                                .micro_batch = flags.micro_batch,
                                .shuffle = !flags.no_shuffle,
                                .seed = static_cast<std::uint64_t>(flags.seed),
                                .workers = 1,
                                .steps = flags.steps,
                                .last_batch = tandem::LastBatch::kWrap};
  const bool is_text = training.is_text();
  Data data{{world, std::move(training), options}, std::nullopt, batch * flags.seq_len, is_text};
  if (validation) {
    options.shuffle = false;
    options.last_batch = tandem::LastBatch::kFill;
    options.steps = std::min(flags.eval_batches, (validation->size() + batch - 1) / batch);
    data.validation.emplace(world, std::move(*validation), options);
  }
  return data;
}

tandem::EngineOptions engine_options(const tandem::World& world, const Flags& flags) {
  tandem::EngineOptions options{.max_grad_norm = flags.clip};
  if (flags.dtype == "fp16") options.compute_dtype = torch::kFloat16;
  if (flags.dtype == "bf16" || (flags.dtype == "auto" && world.has_fast_bf16())) {
    options.compute_dtype = torch::kBFloat16;
  }
  return options;
}

Llama build_sharded(tandem::Engine& engine, const ModelSource& source, const Flags& flags) {
  torch::manual_seed(flags.seed);
  Llama model(source.config, engine.device(), [&](Block block, std::int64_t number) {
    return torch::nn::AnyModule(
        engine.shard(std::move(block), {.recompute = number < flags.recompute}));
  });
  engine.attach(*model);
  if (source.weights) {
    // Older checkpoints store the rotary table, which follows from the configuration.
    const auto is_table = [](const std::string& name) {
      return name.ends_with("rotary_emb.inv_freq");
    };
    tandem::import_weights(engine, *source.weights, {.ignore = is_table});
  }
  return model;
}

tandem::AdamW make_optimizer(const tandem::Engine& engine, double weight_decay) {
  std::vector<Tensor> matrices;
  std::vector<Tensor> others;
  for (const auto& parameter : engine.named_parameters()) {
    (parameter.shape.size() >= 2 ? matrices : others).push_back(parameter.slice);
  }
  tandem::AdamW optimizer(matrices, {.beta2 = 0.95, .weight_decay = weight_decay});
  optimizer.add_group(others, {.beta2 = 0.95, .weight_decay = 0});
  return optimizer;
}

std::string describe_run(const tandem::World& world, const tandem::Engine& engine) {
  double count = 0;
  for (const auto& parameter : engine.named_parameters()) {
    count += static_cast<double>(c10::multiply_integers(parameter.shape));
  }
  const auto memory = engine.memory();
  const auto mib = [](std::int64_t bytes) { return static_cast<double>(bytes) / (1 << 20); };
  return tandem::detail::concat(
      std::fixed, std::setprecision(1), count / 1e6, " M parameters in ",
      c10::getDtypeNames(engine.compute_dtype()).first, " on ", world.size(), " x ",
      world.device_name(), ", ", world.threads(),
      " thread(s) each\nper rank: ", mib(memory.shards + memory.gradients),
      " MiB of weights and gradients, ", mib(memory.root_buffers), " MiB of root buffers, ",
      mib(memory.buffers), " MiB of buffers sized by ", memory.largest_unit);
}

void measure_memory(tandem::World& world, StepMetrics& metrics) {
  const auto device = tandem::device(world);
  double device_mib = 0;
  if (device.is_cuda()) {
    const auto stats = c10::getDeviceAllocator(device.type())->getDeviceStats(device.index());
    device_mib = static_cast<double>(stats.allocated_bytes[0].peak) / (1 << 20);
  }
  const auto peaks = torch::tensor({peak_rss_mib(), device_mib}, torch::kDouble);
  tandem::all_reduce(world, peaks, tandem::ReduceOp::kMax);
  metrics.peak_rss_mib = peaks[0].item<double>();
  if (device.is_cuda()) metrics.peak_device_mib = peaks[1].item<double>();
}

}  // namespace llama
