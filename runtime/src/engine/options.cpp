#include "engine/options.h"

#include <cmath>

#include "device/device.h"
#include "io/divisors.h"
#include "kernels/table.h"
#include "schedule/layout.h"

namespace tandem::detail {

void check_engine_options(const EngineOptions& options, WorldState& world) {
  const int ranks = world.size();
  const auto require = [](bool holds, const char* name, const auto& value, const char* rule) {
    if (!holds) throw Error("[Engine] ", name, " is ", value, "; use ", rule);
  };
  const auto dtype = options.compute_dtype;
  require(dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf, "compute_dtype",
          dtype, "kFloat32, kBFloat16 or kFloat16");
  require(options.max_grad_norm >= 0, "max_grad_norm", options.max_grad_norm,
          "a positive norm, or 0 for no clipping");
  require(options.max_skipped_steps >= 0, "max_skipped_steps", options.max_skipped_steps,
          "0 or more");
  require(options.initial_loss_scale > 0 && std::isfinite(options.initial_loss_scale),
          "initial_loss_scale", options.initial_loss_scale, "a positive number");
  require(options.loss_scale_interval > 0, "loss_scale_interval", options.loss_scale_interval,
          "1 or more");
  require(options.weight_buffers >= 2, "weight_buffers", options.weight_buffers, "2 or more");
  require(options.shard_size == 0 || (options.shard_size > 0 && ranks % options.shard_size == 0),
          "shard_size", options.shard_size,
          concat("a divisor of the ", ranks, " ranks, or 0 for all").c_str());
  const int shard_size = options.shard_size == 0 ? ranks : options.shard_size;
  require(options.expert_size > 0 && shard_size % options.expert_size == 0, "expert_size",
          options.expert_size,
          concat("a divisor of the ", shard_size,
                 shard_size == ranks ? " ranks: " : " ranks of a shard group: ",
                 divisors_text(shard_size))
              .c_str());
  require(options.reduce_dtype == at::kFloat || options.reduce_dtype == at::kBFloat16,
          "reduce_dtype", options.reduce_dtype, "kFloat32 or kBFloat16");
  require(options.memory_budget >= 0, "memory_budget", options.memory_budget,
          "a number of bytes, or 0 for no limit");
  require(options.offload == Offload::kNone || options.offload == Offload::kOptimizer, "offload",
          static_cast<int>(options.offload), "Offload::kNone or Offload::kOptimizer");
  require(options.offload_chunk > 0 && options.offload_chunk % kAlignment == 0, "offload_chunk",
          options.offload_chunk, "a positive multiple of 64");
  require(options.state_dtype == at::kFloat || options.state_dtype == at::kBFloat16, "state_dtype",
          options.state_dtype, "kFloat32 or kBFloat16");
  require(options.fp8_min_width >= 0, "fp8_min_width", options.fp8_min_width,
          "a positive width, or 0 for no limit");
  if (!options.fp8) return;
  require(dtype == at::kBFloat16, "compute_dtype", dtype, "kBFloat16 with fp8, or turn fp8 off");
  if (!kernels::has_fp8(tensor_device(world))) {
    throw Error("[Engine] fp8 is on, but this GPU (", world.backend().device_name(),
                ") cannot multiply in FP8, which takes sm_89 or later; use bf16");
  }
}

std::vector<std::string> describe_options(const EngineOptions& options, const Sharding& sharding) {
  return {concat("compute_dtype ", options.compute_dtype),
          concat("max_grad_norm ", options.max_grad_norm),
          concat("max_skipped_steps ", options.max_skipped_steps),
          concat("initial_loss_scale ", options.initial_loss_scale),
          concat("loss_scale_interval ", options.loss_scale_interval),
          concat("weight_buffers ", options.weight_buffers),
          concat("shard_size ", sharding.group.size),
          concat("expert_size ", options.expert_size),
          concat("reduce_dtype ", options.reduce_dtype),
          concat("overlap ", options.overlap),
          concat("memory_budget ", options.memory_budget),
          concat("register_buffers ", options.register_buffers),
          concat("share_buffers ", options.share_buffers),
          concat("deterministic ", options.deterministic),
          concat("offload ", options.offload == Offload::kNone ? "none" : "optimizer"),
          concat("offload_chunk ", options.offload_chunk),
          concat("state_dtype ", options.state_dtype),
          concat("rounding_seed ", options.rounding_seed),
          concat("fp8 ", options.fp8),
          concat("fp8_min_width ", options.fp8_min_width)};
}

ScheduleOptions schedule_options_for(const EngineOptions& options, const Sharding& sharding,
                                     bool casts) {
  const bool single_rank = sharding.group.size == 1;
  return {.casts = casts,
          .weight_buffers = options.weight_buffers,
          .packs = options.reduce_dtype != at::kFloat && !single_rank,
          .replicated = sharding.is_replicated(),
          .overlaps = options.overlap,
          .in_place = options.register_buffers,
          .single_rank = single_rank,
          .offloads = options.offload != Offload::kNone,
          .fp8 = options.fp8,
          .rounds_gradients = options.state_dtype != at::kFloat};
}

}  // namespace tandem::detail
