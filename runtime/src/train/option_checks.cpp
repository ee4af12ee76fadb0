#include "train/option_checks.h"

#include <cmath>

#include "cost/workload.h"
#include "device/host_memory.h"
#include "engine/state_dict.h"

namespace tandem::detail {

void check_room_to_offload(Engine& engine, const train::Flags& flags,
                           const train::TrainerOptions& options) {
  if (options.moments < 0)
    throw Error("[Trainer] TrainerOptions::moments is ", options.moments, "; use 0 or more");
  if (engine.options().offload == Offload::kNone || !options.costs.model) return;
  auto& world = StateDict(engine).world();
  const auto workload = options.costs.model->workload(cost::Job(), /*cuda=*/false);
  const auto width = static_cast<double>(c10::elementSize(engine.options().state_dtype));
  const bool has_muon = flags.optimizer == "muon" && !flags.eval_only;
  const int moments = flags.eval_only ? 0 : (has_muon ? 2 : options.moments);
  const double with_one_moment =
      has_muon ? cost::count_parameters(workload, &cost::Weights::in_matrices) : 0;
  const double average = flags.ema > 0 ? cost::kFloat : 0;
  const double bytes =
      (width * (cost::count_parameters(workload, &cost::Weights::with_masters) - with_one_moment)) +
      (((moments * width) + average) * cost::count_parameters(workload, &cost::Weights::trained));
  const int shards = flags.shard_size > 0 ? flags.shard_size : world.size();
  const auto what = concat("master weights", moments > 0 ? " and optimizer state" : "",
                           average > 0 ? ", with the moving average" : "");
  world.host().all_or_none(
      "Trainer", [&] { HostMemory::of(world).require(std::llround(bytes / shards), what); });
}

void check_allows_fp8(const Engine& engine) {
  const auto layers = engine.fp8_layers();
  if (!engine.options().fp8 || layers.in_fp8 + layers.too_small + layers.misshapen > 0) return;
  throw Error(
      "--dtype is fp8, but no layer of the model can run in it: that takes tandem::nn's linear "
      "layers, inside units. Use --dtype bf16");
}

}  // namespace tandem::detail
