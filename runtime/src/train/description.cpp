// The lines with which a run starts.
#include <torch/types.h>

#include <string>
#include <vector>

#include "engine/engine_state.h"
#include "engine/offloaded_update.h"
#include "io/text.h"
#include "schedule/operation.h"
#include "tandem/collectives.h"
#include "tandem/train/setup.h"

namespace tandem::train {
namespace {

using detail::concat;

std::string mib_text(std::int64_t bytes) {
  return detail::format_fixed(static_cast<double>(bytes) / (1 << 20), 1);
}

// The engine makes them in the first step, once it has seen the optimizer.
std::int64_t coming_offload_buffers(const Engine& engine, int moments) {
  const detail::OffloadBuffer buffer(engine.state().model().scheduled_units(),
                                     engine.options().offload_chunk, moments);
  return detail::kOffloadBuffers * buffer.bytes();
}

std::string describe_memory(const Engine& engine, int moments) {
  const auto memory = engine.memory();
  const auto state = moments > 0 ? ", optimizer state " + mib_text(moments * memory.gradients) : "";
  const bool offloads = engine.options().offload != Offload::kNone;
  std::string text = "MiB per rank before activations: ";
  if (!engine.frozen_parameters().empty())
    text += "frozen weights " + mib_text(memory.frozen) + ", ";
  if (!offloads) text += "weights " + mib_text(memory.shards) + ", ";
  if (memory.compute_shards > 0) text += "compute shards " + mib_text(memory.compute_shards) + ", ";
  text += concat("gradients ", mib_text(memory.gradients), offloads ? "" : state, ", root buffers ",
                 mib_text(memory.root_buffers), ", buffers ", mib_text(memory.buffers),
                 " (sized by ", memory.largest_unit, ")");
  if (!offloads) return text;
  const auto buffers =
      memory.offload_buffers > 0 ? memory.offload_buffers : coming_offload_buffers(engine, moments);
  const bool is_known = moments > 0 || memory.offload_buffers > 0;
  return concat(text, ", offload buffers ", is_known ? "" : "at least ", mib_text(buffers),
                "\nMiB per rank in host memory: weights ", mib_text(memory.offloaded_shards),
                state);
}

std::string describe_fp8(const Engine& engine) {
  const auto layers = engine.fp8_layers();
  std::vector<std::string> reasons;
  if (layers.too_small > 0) {
    reasons.push_back(concat(layers.too_small, " too small to gain, by --fp8-min-width ",
                             engine.options().fp8_min_width));
  }
  if (layers.misshapen > 0)
    reasons.push_back(concat(layers.misshapen, " with a width that is no multiple of 16"));
  const auto others = layers.too_small + layers.misshapen;
  const auto counts = layers.in_fp8 > 0
                          ? concat(layers.in_fp8, " linear layer(s) run in FP8, and ", others)
                          : concat("no layer runs in FP8, so this is a run in bf16; all ", others);
  return concat(counts, " stay in bf16", reasons.empty() ? "" : ": ", detail::join(reasons, "; "));
}

}  // namespace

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
  std::vector<std::string> lines = {concat(detail::format_fixed(all / 1e6, 1), " M parameters in ",
                                           c10::getDtypeNames(engine.compute_dtype()).first, " on ",
                                           world.size(), " rank(s) of ", hosts.item<int>(),
                                           " host(s), each with ", world.device_name(), " and ",
                                           world.threads(), " thread(s)")};
  if (frozen > 0) {
    lines.push_back(concat(trained, " parameters train, which is ",
                           detail::format_fixed(100 * static_cast<double>(trained) / all, 2),
                           "%; the others are frozen"));
  }
  if (engine.options().fp8) lines.push_back(describe_fp8(engine));
  if (engine.options().state_dtype == at::kBFloat16)
    lines.emplace_back("weights, gradients and optimizer state are bf16, rounded stochastically");
  lines.push_back(engine.kernels());
  lines.push_back(describe_memory(engine, moments));
  return detail::join(lines, "\n");
}

}  // namespace tandem::train
