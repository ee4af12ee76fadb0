#include "tandem/train/setup.h"

#include <torch/types.h>

#include <vector>

#include "io/text.h"
#include "tandem/collectives.h"
#include "train/step_log.h"

namespace tandem::train {

at::ScalarType dtype_named(const std::string& name) {
  if (name == "bf16") return torch::kBFloat16;
  if (name == "fp16") return torch::kFloat16;
  if (name == "fp32") return torch::kFloat32;
  throw Error("[dtype_named] there is no dtype '", name, "'; use fp32, bf16 or fp16");
}

EngineOptions engine_options(const World& world, const Flags& flags) {
  const auto fastest = world.has_fast_bf16() ? torch::kBFloat16 : torch::kFloat32;
  return {.compute_dtype = flags.dtype == "auto" ? fastest : dtype_named(flags.dtype),
          .max_grad_norm = flags.clip,
          .weight_buffers = flags.weight_buffers > 0 ? flags.weight_buffers : kAllUnits,
          .shard_size = flags.shard_size,
          .reduce_dtype = dtype_named(flags.reduce_dtype),
          .overlap = !flags.no_overlap,
          .memory_budget = flags.memory_budget,
          .register_buffers = flags.register_buffers,
          .share_buffers = !flags.no_share_buffers,
          .deterministic = flags.deterministic};
}

AdamW make_optimizer(const Engine& engine, double weight_decay) {
  std::vector<torch::Tensor> matrices;
  std::vector<torch::Tensor> others;
  for (const auto& parameter : engine.named_parameters()) {
    (parameter.shape.size() >= 2 ? matrices : others).push_back(parameter.slice);
  }
  AdamW optimizer(matrices, {.beta2 = 0.95, .weight_decay = weight_decay});
  optimizer.add_group(others, {.beta2 = 0.95, .weight_decay = 0});
  return optimizer;
}

std::string describe_run(World& world, const Engine& engine, int moments) {
  const auto hosts = torch::tensor({world.local_rank() == 0 ? 1 : 0});
  all_reduce(world, hosts);
  const auto count = [](const auto& parameters) {
    std::int64_t sum = 0;
    for (const auto& parameter : parameters) sum += c10::multiply_integers(parameter.shape);
    return sum;
  };
  const auto trained = count(engine.named_parameters());
  const auto frozen = count(engine.frozen_parameters());
  const auto all = static_cast<double>(trained + frozen);
  const auto share =
      detail::concat(trained, " parameters train, which is ",
                     detail::format_fixed(100 * static_cast<double>(trained) / all, 2),
                     "%; the others are frozen\n");
  const auto memory = engine.memory();
  const auto mib = [](std::int64_t bytes) {
    return detail::format_fixed(static_cast<double>(bytes) / (1 << 20), 1);
  };
  const auto state = moments > 0 ? ", optimizer state " + mib(moments * memory.gradients) : "";
  return detail::concat(detail::format_fixed(all / 1e6, 1), " M parameters in ",
                        c10::getDtypeNames(engine.compute_dtype()).first, " on ", world.size(),
                        " rank(s) of ", hosts.item<int>(), " host(s), each with ",
                        world.device_name(), " and ", world.threads(), " thread(s)\n",
                        frozen > 0 ? share : "", engine.kernels(),
                        "\nMiB per rank before activations: ",
                        frozen > 0 ? "frozen weights " + mib(memory.frozen) + ", " : "", "weights ",
                        mib(memory.shards), ", gradients ", mib(memory.gradients), state,
                        ", root buffers ", mib(memory.root_buffers), ", buffers ",
                        mib(memory.buffers), " (sized by ", memory.largest_unit, ")");
}

void measure_memory(World& world, StepMetrics& metrics) {
  detail::compare_ranks(world, metrics, false);
}

}  // namespace tandem::train
