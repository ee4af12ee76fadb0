#include "training/setup.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <torch/types.h>

#include <iomanip>
#include <vector>

#include "tandem/collectives.h"
#include "tandem/metrics.h"
#include "training/text.h"

namespace training {

at::ScalarType dtype_named(const std::string& name) {
  if (name == "bf16") return torch::kBFloat16;
  return name == "fp16" ? torch::kFloat16 : torch::kFloat32;
}

tandem::EngineOptions engine_options(const tandem::World& world, const Flags& flags) {
  const bool takes_bf16 = flags.dtype == "auto" && world.has_fast_bf16();
  return {.compute_dtype = dtype_named(takes_bf16 ? "bf16" : flags.dtype),
          .max_grad_norm = flags.clip,
          .weight_buffers = flags.weight_buffers > 0 ? flags.weight_buffers : tandem::kAllUnits,
          .shard_size = flags.shard_size,
          .reduce_dtype = dtype_named(flags.reduce_dtype),
          .overlap = !flags.no_overlap,
          .memory_budget = flags.memory_budget,
          .register_buffers = flags.register_buffers,
          .share_buffers = !flags.no_share_buffers,
          .deterministic = flags.deterministic};
}

tandem::AdamW make_optimizer(const tandem::Engine& engine, double weight_decay) {
  std::vector<torch::Tensor> matrices;
  std::vector<torch::Tensor> others;
  for (const auto& parameter : engine.named_parameters()) {
    (parameter.shape.size() >= 2 ? matrices : others).push_back(parameter.slice);
  }
  tandem::AdamW optimizer(matrices, {.beta2 = 0.95, .weight_decay = weight_decay});
  optimizer.add_group(others, {.beta2 = 0.95, .weight_decay = 0});
  return optimizer;
}

std::string describe_run(tandem::World& world, const tandem::Engine& engine) {
  const auto hosts = torch::tensor({world.local_rank() == 0 ? 1 : 0});
  tandem::all_reduce(world, hosts);
  double count = 0;
  for (const auto& parameter : engine.named_parameters()) {
    count += static_cast<double>(c10::multiply_integers(parameter.shape));
  }
  const auto memory = engine.memory();
  const auto mib = [](std::int64_t bytes) { return static_cast<double>(bytes) / (1 << 20); };
  return concat(std::fixed, std::setprecision(1), count / 1e6, " M parameters in ",
                c10::getDtypeNames(engine.compute_dtype()).first, " on ", world.size(),
                " rank(s) of ", hosts.item<int>(), " host(s), each with ", world.device_name(),
                " and ", world.threads(), " thread(s)\n", engine.kernels(),
                "\nMiB per rank before activations: weights ", mib(memory.shards), ", gradients ",
                mib(memory.gradients), ", optimizer state ", mib(2 * memory.gradients),
                ", root buffers ", mib(memory.root_buffers), ", buffers ", mib(memory.buffers),
                " (sized by ", memory.largest_unit, ")");
}

void measure_memory(tandem::World& world, StepMetrics& metrics) {
  const auto device = tandem::device(world);
  double device_mib = 0;
  if (device.is_cuda()) {
    const auto stats = c10::getDeviceAllocator(device.type())->getDeviceStats(device.index());
    device_mib = static_cast<double>(stats.allocated_bytes[0].peak) / (1 << 20);
  }
  const auto peaks = tandem::max_over_ranks(world, {peak_rss_mib(), device_mib});
  metrics.peak_rss_mib = peaks[0];
  if (device.is_cuda()) metrics.peak_device_mib = peaks[1];
}

}  // namespace training
