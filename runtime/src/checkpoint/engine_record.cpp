#include "checkpoint/engine_record.h"

#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <torch/version.h>

#include <cmath>
#include <iomanip>
#include <limits>
#include <vector>

#include "checkpoint/restore.h"
#include "checkpoint/tensors.h"
#include "engine/state_dict.h"
#include "io/text.h"
#include "kernels/choice.h"
#include "tandem/log.h"

namespace tandem::detail {
namespace {

// A frozen base would hide the growth of what trains.
double weight_norm(const StateDict& engine) {
  std::vector<at::Tensor> norms;
  for (const auto& slice : engine.slices()) {
    if (!slice.is_first_replica || slice.values.numel() == 0) continue;
    // A CPU would widen a whole bf16 slice first, and its sum of a long one loses the later terms.
    const auto most = slice.values.is_cpu() ? kStagedElements : slice.values.numel();
    for (const auto& piece : slice.values.detach().split(most))
      norms.push_back(at::linalg_vector_norm(piece, 2, std::nullopt, false, at::kFloat));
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

std::string kernels_of(const StateDict& engine) {
  const auto& options = engine.options();
  if (!options.deterministic) return "";
  return concat(kernels::describe(engine.device(), options.compute_dtype), "; ",
                c10::getDtypeNames(options.compute_dtype).first, options.fp8 ? " with FP8" : "",
                options.state_dtype == at::kBFloat16 ? ", state in bf16" : "", ", ",
                engine.world().threads(), " thread(s), libtorch ", TORCH_VERSION);
}

}  // namespace

EngineRecord record_engine(const StateDict& engine) {
  return {.history = engine.update_state().history,
          .weight_norm = weight_norm(engine),
          .kernels = kernels_of(engine)};
}

void plan_engine_record(Restore& restore, const std::string& entry, const StateDict& engine) {
  auto record = EngineRecord::of(restore.manifest(), entry);
  // With changed data or settings, higher losses need not mean a divergence.
  if (restore.has_changes() && record.history.seems_healthy()) record.history.reset_baseline();
  restore.defer([engine, history = record.history] { engine.update_state().history = history; });

  const auto now = kernels_of(engine);
  if (restore.weights_only() || engine.world().rank() != 0) return;
  if (now.empty() || record.kernels.empty() || now == record.kernels) return;
  restore.defer([saved = record.kernels, now] {
    log::warning(concat("[resume] this deterministic run will not give the bits of an unbroken ",
                        "one: it had '", saved, "' and now has '", now, "'"));
  });
}

}  // namespace tandem::detail
