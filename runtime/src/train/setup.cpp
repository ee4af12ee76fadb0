#include "tandem/train/setup.h"

#include <torch/types.h>

#include <memory>
#include <vector>

#include "engine/engine_state.h"
#include "muon/as_matrices.h"
#include "tandem/muon.h"
#include "train/step_log.h"

namespace tandem::train {
namespace {

void check_freeze_leaves_matrices(const Engine& engine, const Flags& flags) {
  if (flags.freeze.empty() || !engine.is_attached()) return;
  for (const auto* parameter : engine.state().model().parameters()) {
    if (detail::as_matrices(*parameter)) return;
  }
  throw Error(
      "--optimizer is muon, but --freeze leaves it no matrix of the layers to train; narrow "
      "--freeze, or use --optimizer adamw");
}

}  // namespace

at::ScalarType dtype_named(const std::string& name) {
  if (name == "bf16") return torch::kBFloat16;
  if (name == "fp16") return torch::kFloat16;
  if (name == "fp32") return torch::kFloat32;
  throw Error("[dtype_named] there is no dtype '", name, "'; use fp32, bf16 or fp16");
}

EngineOptions engine_options(const World& world, const Flags& flags) {
  const bool fp8 = flags.dtype == "fp8";
  const auto unnamed = fp8 || world.has_fast_bf16() ? torch::kBFloat16 : torch::kFloat32;
  if (flags.offload != "none" && flags.offload != "optimizer")
    throw Error("[engine_options] offload is '", flags.offload, "'; use none or optimizer");
  return {.compute_dtype = fp8 || flags.dtype == "auto" ? unnamed : dtype_named(flags.dtype),
          .max_grad_norm = flags.clip,
          .weight_buffers = flags.weight_buffers > 0 ? flags.weight_buffers : kAllUnits,
          .shard_size = flags.shard_size,
          .reduce_dtype = dtype_named(flags.reduce_dtype),
          .overlap = !flags.no_overlap,
          .memory_budget = flags.memory_budget,
          .register_buffers = flags.register_buffers,
          .share_buffers = !flags.no_share_buffers,
          .deterministic = flags.deterministic,
          .offload = flags.offload == "optimizer" ? Offload::kOptimizer : Offload::kNone,
          .state_dtype = dtype_named(flags.state_dtype),
          .rounding_seed = flags.seed,
          .fp8 = fp8,
          .fp8_min_width = flags.fp8_min_width.value_or(EngineOptions().fp8_min_width),
          .expert_size = flags.expert_size};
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

std::shared_ptr<torch::optim::Optimizer> make_optimizer(const Engine& engine, const Flags& flags) {
  if (flags.optimizer == "muon") {
    check_freeze_leaves_matrices(engine, flags);
    return std::make_shared<Muon>(engine, MuonOptions{.weight_decay = flags.weight_decay});
  }
  if (flags.optimizer == "adamw")
    return std::make_shared<AdamW>(make_optimizer(engine, flags.weight_decay));
  throw Error("[make_optimizer] the optimizer is '", flags.optimizer, "'; use adamw or muon");
}

void measure_memory(World& world, StepMetrics& metrics) {
  detail::compare_ranks(world, metrics, false);
}

}  // namespace tandem::train
