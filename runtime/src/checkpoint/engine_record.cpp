#include "checkpoint/engine_record.h"

#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <torch/version.h>

#include <cmath>
#include <iomanip>
#include <limits>
#include <vector>

#include "checkpoint/restore.h"
#include "engine/engine_state.h"
#include "kernels/choice.h"
#include "tandem/log.h"
#include "io/text.h"

namespace tandem::detail {
namespace {

double weight_norm(EngineState& engine) {
  std::vector<at::Tensor> norms;
  for (const auto* parameter : engine.model().parameters()) {
    if (engine.sharding().is_first_replica && parameter->slice.numel() > 0)
      norms.push_back(at::linalg_vector_norm(parameter->slice.detach()));
  }
  const double own = norms.empty() ? 0 : at::linalg_vector_norm(at::stack(norms)).item<double>();
  double norm = 0;
  for (const auto& text :
       engine.world().host().all_gather("Checkpoints::save", concat(std::setprecision(9), own))) {
    norm = std::hypot(norm,
                      to_number<double>(text).value_or(std::numeric_limits<double>::quiet_NaN()));
  }
  return norm;
}

std::string kernels_of(const EngineState& engine) {
  const auto& options = engine.options();
  if (!options.deterministic) return "";
  return concat(kernels::describe(engine.device(), options.compute_dtype), "; ",
                c10::getDtypeNames(options.compute_dtype).first, ", ", engine.world().threads(),
                " thread(s), libtorch ", TORCH_VERSION);
}

}  // namespace

EngineRecord record_engine(EngineState& engine) {
  return {.history = engine.totals().history(),
          .weight_norm = weight_norm(engine),
          .kernels = kernels_of(engine)};
}

void plan_engine_record(Restore& restore, const std::string& entry, EngineState& engine) {
  auto record = EngineRecord::of(restore.manifest(), entry);
  // Other data may have higher losses for good.
  if (restore.has_changes() && record.history.seems_healthy()) record.history.reset_baseline();
  restore.then([&engine, history = record.history] { engine.totals().history() = history; });

  const auto now = kernels_of(engine);
  if (restore.weights_only() || engine.world().rank() != 0) return;
  if (now.empty() || record.kernels.empty() || now == record.kernels) return;
  restore.then([then = record.kernels, now] {
    log::warning(concat("[resume] this deterministic run will not give the bits of an unbroken ",
                        "one: it had '", then, "' and now has '", now, "'"));
  });
}

}  // namespace tandem::detail
