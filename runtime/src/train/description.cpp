// The lines with which a run starts.
#include "train/description.h"

#include <torch/types.h>

#include <string>
#include <vector>

#include "cost/workload.h"
#include "engine/engine_state.h"
#include "engine/offloaded_update.h"
#include "io/text.h"
#include "schedule/operation.h"
#include "tandem/collectives.h"
#include "tandem/muon.h"
#include "tandem/train/setup.h"

namespace tandem::detail {
namespace {

std::string millions_text(double count) { return format_fixed(count / 1e6, 1) + " M"; }

std::string mib_text(std::int64_t bytes) {
  return format_fixed(static_cast<double>(bytes) / (1 << 20), 1);
}

// The engine makes them in the first step, once it has seen the optimizer.
std::int64_t coming_offload_buffers(const Engine& engine, int moments) {
  const OffloadBuffer buffer(engine.state().model().scheduled_units(),
                             engine.options().offload_chunk, moments);
  return kOffloadBuffers * buffer.bytes();
}

std::string describe_memory(const Engine& engine, int moments, const Muon* muon) {
  const auto memory = engine.memory();
  auto state_bytes = moments * memory.gradients;
  if (muon != nullptr) {  // whose matrices keep one moment
    for (const auto& slice : muon->param_groups().front().params())
      state_bytes -= slice.numel() * slice.element_size();
  }
  const auto state = moments > 0 ? ", optimizer state " + mib_text(state_bytes) : "";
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
  return concat(counts, " stay in bf16", reasons.empty() ? "" : ": ", join(reasons, "; "));
}

// The costs do not know of adapters that a program has added itself, but those are all active.
double inactive_parameters(const ModelCosts& costs) {
  if (!costs.model || costs.model->experts == 1) return 0;
  const auto workload = costs.model->workload(cost::Job(), /*cuda=*/false);
  return cost::count_parameters(workload) -
         cost::count_parameters(workload, &cost::Weights::active);
}

std::string describe_expert_layout(const World& world, const EngineOptions& options) {
  const int shards = options.shard_size > 0 ? options.shard_size : world.size();
  const int holders = shards / options.expert_size;
  return concat("the experts are shared out among ", options.expert_size, " ranks",
                holders > 1 ? concat(", and each share is sharded over ", holders) : "");
}

std::string describe_muon(const MuonCounts& counts) {
  return concat("Muon takes ", counts.matrices, " matrices of the layers, with ",
                counts.matrix_elements, " parameters; AdamW takes the other ",
                counts.adamw_elements);
}

}  // namespace

std::string describe_aux_loss(std::optional<double> coefficient) {
  if (!coefficient) return "as the model sets it";
  return *coefficient == 0 ? "off" : concat("weighted by ", *coefficient);
}

std::string describe_run(World& world, const Engine& engine, const RunTraits& traits) {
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
  std::vector<std::string> lines = {concat(
      millions_text(all), " parameters in ", c10::getDtypeNames(engine.compute_dtype()).first,
      " on ", world.size(), " rank(s) of ", hosts.item<int>(), " host(s), each with ",
      world.device_name(), " and ", world.threads(), " thread(s)")};
  if (const double inactive = inactive_parameters(traits.costs); inactive > 0) {
    lines.push_back(concat(millions_text(all - inactive),
                           " of them are active for a token, which is ",
                           format_fixed(100 * (all - inactive) / all, 1), "%"));
  }
  if (frozen > 0) {
    lines.push_back(concat(trained, " parameters train, which is ",
                           format_fixed(100 * static_cast<double>(trained) / all, 2),
                           "%; the others are frozen"));
  }
  if (engine.options().expert_size > 1)
    lines.push_back(describe_expert_layout(world, engine.options()));
  if (traits.aux_loss)
    lines.push_back("the auxiliary loss is " + describe_aux_loss(traits.aux_loss));
  if (traits.context_size > 1)
    lines.push_back(concat("each sequence is split over ", traits.context_size, " ranks"));
  const auto* muon = dynamic_cast<const Muon*>(traits.optimizer);
  if (muon != nullptr) lines.push_back(describe_muon(muon->counts()));
  if (engine.options().fp8) lines.push_back(describe_fp8(engine));
  if (engine.options().state_dtype == at::kBFloat16)
    lines.emplace_back("weights, gradients and optimizer state are bf16, rounded stochastically");
  lines.push_back(engine.kernels());
  lines.push_back(describe_memory(engine, muon != nullptr ? 2 : traits.moments, muon));
  return join(lines, "\n");
}

}  // namespace tandem::detail

namespace tandem::train {

std::string describe_run(World& world, const Engine& engine, int moments) {
  return detail::describe_run(world, engine, detail::RunTraits{.moments = moments});
}

}  // namespace tandem::train
