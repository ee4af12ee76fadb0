#include "engine/step_record.h"

#include <cstring>
#include <utility>

#include "tandem/step_stats.h"

namespace tandem {

const detail::StepResult& detail::StepRecord::result() {
  if (copied_) {
    copied_->synchronize();
    std::memcpy(&result_, pinned_.get(), sizeof(result_));
    copied_.reset();
    pinned_.reset();
  }
  return result_;
}

double detail::StepRecord::stalled_seconds() {
  for (const auto& [begin, end] : std::exchange(stalls_, {})) stalled_ += end() - begin();
  return stalled_.count();
}

double StepStats::loss() const { return record_->result().loss; }
double StepStats::weight() const { return record_->result().weight; }
double StepStats::grad_norm() const { return record_->result().grad_norm; }
bool StepStats::skipped() const { return record_->result().skipped(); }
at::Tensor StepStats::skipped_on_device() const { return record_->skip(); }
double StepStats::loss_scale() const { return record_->result().loss_scale; }
double StepStats::exposed_communication_seconds() const { return record_->stalled_seconds(); }

}  // namespace tandem
