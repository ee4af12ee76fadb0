#pragma once

#include <cstdint>
#include <optional>

#include "tandem/engine.h"
#include "tandem/planning.h"
#include "tandem/trace.h"
#include "tandem/train/flags.h"

namespace tandem::detail {

/// Measures a few early steps of a job: for --trace, for timeline.json in --out, and for --profile.
/// All ranks make every call but `starts_trace`.
class StepProbes {
 public:
  /// The job begins after `last_step`. A rank has `samples` in its first backward of a step.
  StepProbes(World& world, Engine& engine, const train::Flags& flags, std::int64_t last_step,
             std::int64_t samples);

  bool starts_trace(std::int64_t step) const { return traces_ && step == first_traced_; }
  void begin_step(std::int64_t step);
  /// Writes what ends with `step`, and says whether that has waited for the device on all ranks.
  bool end_step(std::int64_t step);
  /// Writes a trace that is under way, and warns of files for which the job took too few steps.
  void end_job();

 private:
  void write_trace();

  World& world_;
  Engine& engine_;
  const train::Flags& flags_;
  std::int64_t samples_;
  bool traces_;
  std::int64_t first_traced_;
  std::int64_t last_traced_;
  std::int64_t profiled_;
  bool has_traced_ = false;
  bool has_profiled_ = false;
  std::optional<Trace> trace_;
  std::optional<StepProfile> profile_;
};

}  // namespace tandem::detail
