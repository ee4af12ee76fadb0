#include "training/run.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <utility>

#include "tandem/collectives.h"
#include "tandem/log.h"
#include "tandem/weights.h"
#include "training/outputs.h"
#include "training/setup.h"
#include "training/text.h"

namespace training {

Run::Run(tandem::World& world, Flags flags, RunOptions options)
    : world_(world),
      flags_(std::move(flags)),
      options_(std::move(options)),
      learning_rate_(flags_, options_.default_lr),
      schedule_(learning_rate_.describe()),
      report_(world.rank() == 0, flags_.out, flags_.steps, options_.items),
      step_start_(world) {
  if (!flags_.out.empty()) {
    checkpoints_.emplace(
        world, std::filesystem::path(flags_.out) / "checkpoints",
        tandem::CheckpointOptions{.keep = flags_.keep,
                                  .stop_on_signal = !flags_.no_save,
                                  .settings = options_.settings,
                                  .files = options_.files,
                                  .pin_ahead = !flags_.no_save && !flags_.eval_only});
  } else if (flags_.save_every != Flags().save_every && !flags_.no_save) {
    throw tandem::Error("--save-every needs --out, the folder to save in");
  } else if (flags_.rollback) {
    throw tandem::Error("--rollback needs --out, the folder of the run");
  }
  if (!flags_.export_to.empty())
    tandem::prepare_export(world, flags_.export_to, {.files = options_.files});
  if (world.rank() == 0) check_outputs(flags_, options_.inputs, options_.files);
}

bool Run::resume(tandem::Engine& engine, torch::optim::Optimizer& optimizer,
                 tandem::DataLoader& loader) {
  engine_ = &engine;
  optimizer_ = &optimizer;
  loader_ = &loader;
  if (!flags_.eval_only) report_.say(describe_run(world_, engine));
  if (!checkpoints_) return false;
  checkpoints_->track("model", engine);
  checkpoints_->track("optimizer", optimizer);
  checkpoints_->track("loader", loader);
  checkpoints_->track("schedule", schedule_);
  const auto saved = checkpoints_->resume({.weights_only = flags_.eval_only,
                                           .allow_changes = flags_.allow_changes,
                                           .rollback = flags_.rollback});
  step_ = saved.value_or(0);
  if (flags_.eval_only && !saved) {
    const auto problem = "--out '" + flags_.out + "' has no checkpoint";
    if (!flags_.export_to.empty()) throw tandem::Error(problem, " to export");
    if (world_.rank() == 0) tandem::log::warning(problem + ", so this is the model as it starts");
  }
  if (flags_.eval_only) {
    // This job's own files follow from its data, on which the weights were not trained.
    if (saved) options_.files = checkpoints_->resumed_files();
    return saved.has_value();
  }

  report_.start_after(step_, checkpoints_->rolled_back());
  const auto earlier = std::exchange(schedule_, learning_rate_.describe());
  if (step_ >= flags_.steps) {
    report_.say(concat("the run is at step ", step_, " already; raise --steps to go on"));
  } else if (saved) {
    report_.say(concat("resuming after step ", step_));
    if (earlier != schedule_)
      report_.say("the learning rate was " + earlier + "; it is now " + schedule_);
  }
  return saved.has_value();
}

void Run::begin_step() {
  // The first two steps allocate, and learn the order of the units.
  if (first_traced_ == 0) first_traced_ = std::min(step_ + 3, flags_.steps);
  if (step_ + 1 == first_traced_ && !(flags_.trace.empty() && flags_.out.empty())) {
    flush();  // or the trace would begin in the step before
    trace_.emplace(world_);
  }
  // Steps follow each other without a gap, unless something between them has flushed.
  step_start_ = pending_ ? pending_->end : tandem::Timestamp(world_);
  waited_before_ = loader_->wait_seconds();
  ++step_;
  for (auto& group : optimizer_->param_groups()) group.options().set_lr(learning_rate_.at(step_));
}

void Run::write_trace() {
  if (!trace_) return;
  // Writing waits for the recorded transfers. This has all ranks do so, and not rank 0 alone.
  tandem::all_reduce(world_, at::zeros({1}));
  if (!flags_.trace.empty()) trace_->write(flags_.trace);
  if (!flags_.out.empty() && world_.rank() == 0)
    trace_->write_own(std::filesystem::path(flags_.out) / "timeline.json");
  trace_.reset();
}

bool Run::is_due(std::int64_t interval) const {
  return step_ == flags_.steps || (interval > 0 && step_ % interval == 0);
}

Run::Pending& Run::add_pending(const tandem::StepStats& stats) {
  StepMetrics metrics{.step = step_,
                      .lr = learning_rate_.at(step_),
                      .data_wait_ms = 1000 * (loader_->wait_seconds() - waited_before_)};
  measure_memory(world_, metrics);
  const bool registers = flags_.register_buffers && flags_.shard_size != 1 && world_.size() > 1;
  if (metrics.peak_device_mib && registers) {  // which libtorch does not see
    const auto memory = engine_->memory();
    *metrics.peak_device_mib +=
        static_cast<double>(memory.buffers + memory.root_buffers) / (1 << 20);
  }
  const tandem::Timestamp end(world_);
  flush();
  return pending_.emplace(Pending{std::move(metrics), stats, step_start_, end});
}

void Run::flush() {
  auto pending = std::exchange(pending_, std::nullopt);
  if (!pending) return;
  auto& [metrics, stats, start, end] = *pending;
  metrics.loss = stats.loss();
  metrics.grad_norm = stats.grad_norm();
  metrics.skipped = stats.skipped();
  ++(metrics.skipped ? skipped_ : updates_);
  metrics.step_ms = 1000 * end.seconds_since(start);
  metrics.items_per_s = 1000 * stats.weight() / metrics.step_ms;
  if (const auto peak = tandem::peak_flops(world_, engine_->compute_dtype());
      peak && options_.flops_per_item > 0)
    metrics.mfu = metrics.items_per_s * options_.flops_per_item / (*peak * world_.size());
  metrics.exposed_comm_ms = 1000 * stats.exposed_communication_seconds();
  report_.add(metrics);
}

bool Run::end_step(const tandem::StepStats& stats, const Validate& validate) {
  auto& metrics = add_pending(stats).metrics;
  const auto traced_steps = flags_.trace.empty() ? 1 : flags_.trace_steps;
  const bool ends_trace =
      trace_ && step_ == std::min(first_traced_ + traced_steps - 1, flags_.steps);
  const bool validates = validate && is_due(flags_.eval_every);
  if (ends_trace) write_trace();
  if (validates) metrics.validation = validate();
  if (ends_trace || validates || world_.device_kind() == tandem::DeviceKind::kCpu) flush();
  if (!checkpoints_ || flags_.no_save) return true;

  const auto save = [&] {
    flush();
    report_.sync();  // or a crash could keep the checkpoint and lose lines before it
    checkpoints_->save(step_);
  };
  const bool saved = is_due(flags_.save_every);
  if (saved) save();
  if (!checkpoints_->stop_requested() || step_ == flags_.steps) return true;
  if (!saved) save();
  checkpoints_->wait();
  write_trace();
  report_.say(
      concat("stopped on request; step ", step_, " is saved, and the same command resumes"));
  return false;
}

bool Run::take_steps(const std::function<void(tandem::Step&)>& accumulate,
                     const Validate& validate) {
  try {
    for (auto& step : *loader_) {
      begin_step();
      accumulate(step);
      if (!end_step(engine_->step(*optimizer_), validate)) return false;
    }
  } catch (...) {
    try {
      flush();  // all ranks have queued that step, so it ends whatever has become of them since
    } catch (...) {  // NOLINT(bugprone-empty-catch): the first cause is the one to tell
    }
    throw;
  }
  flush();
  return true;
}

int Run::train(const std::function<void(tandem::Step&)>& accumulate, const Validate& validate) {
  int status = 0;
  if (flags_.eval_only) {
    if (!validate) throw tandem::Error("--eval-only has no data to validate on");
    report_.add_validation(step_, validate());
  } else if (!take_steps(accumulate, validate)) {
    status = tandem::kPreemptedStatus;
  }
  if (!flags_.trace.empty() && (first_traced_ == 0 || step_ < first_traced_) && world_.rank() == 0)
    tandem::log::warning("--trace was not written, since the run took too few steps");
  if (status == 0) finish();
  return status;
}

void Run::finish() {
  if (checkpoints_) checkpoints_->wait();
  if (!flags_.eval_only) tandem::check_weights(*engine_);
  // A single one may be an ordinary overflow, in a job that resumed just before the end.
  if (updates_ == 0 && skipped_ > 1) {
    throw tandem::Error("all ", skipped_, " steps since resuming were skipped, so this job has ",
                        "trained nothing. If the run has diverged, resume with --rollback");
  }
  if (flags_.export_to.empty()) return;
  tandem::export_weights(*engine_, flags_.export_to,
                         {.dtype = dtype_named(flags_.export_dtype), .files = options_.files});
  if (!flags_.eval_only) report_.say("exported to " + flags_.export_to);
}

}  // namespace training
