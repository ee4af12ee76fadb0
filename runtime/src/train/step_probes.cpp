#include "train/step_probes.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <filesystem>

#include "tandem/collectives.h"
#include "tandem/log.h"

namespace tandem::detail {

// The first two steps allocate, and learn the order of the units. The profile follows the trace,
// since each would distort the other.
StepProbes::StepProbes(World& world, Engine& engine, const train::Flags& flags,
                       std::int64_t last_step, std::int64_t samples)
    : world_(world),
      engine_(engine),
      flags_(flags),
      samples_(samples),
      traces_(!flags.trace.empty() || !flags.out.empty()),
      first_traced_(std::min(last_step + 3, flags.steps)),
      last_traced_(
          std::min(first_traced_ + (flags.trace.empty() ? 0 : flags.trace_steps - 1), flags.steps)),
      profiled_(traces_ ? std::min(last_traced_ + 1, flags.steps) : first_traced_) {}

void StepProbes::begin_step(std::int64_t step) {
  if (starts_trace(step)) trace_.emplace(world_);
  if (step == profiled_ && !flags_.profile.empty() && world_.rank() == 0)
    profile_.emplace(engine_, samples_);
}

bool StepProbes::end_step(std::int64_t step) {
  if (profile_) {
    profile_->write(flags_.profile);
    profile_.reset();
    has_profiled_ = true;
  }
  if (!trace_ || step != last_traced_) return false;
  write_trace();
  return true;
}

void StepProbes::end_job() {
  write_trace();
  if (world_.rank() != 0) return;
  if (!flags_.trace.empty() && !has_traced_)
    log::warning("--trace was not written, since the run took too few steps");
  if (!flags_.profile.empty() && !has_profiled_)
    log::warning("--profile was not written, since the run took too few steps");
}

void StepProbes::write_trace() {
  if (!trace_) return;
  // Writing waits for the recorded transfers. This has all ranks do so, and not rank 0 alone.
  all_reduce(world_, at::zeros({1}));
  if (!flags_.trace.empty()) trace_->write(flags_.trace);
  if (!flags_.out.empty() && world_.rank() == 0)
    trace_->write_own(std::filesystem::path(flags_.out) / "timeline.json");
  trace_.reset();
  has_traced_ = true;
}

}  // namespace tandem::detail
