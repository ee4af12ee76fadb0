#include "training/run.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "tandem/collectives.h"
#include "tandem/log.h"
#include "tandem/weights.h"
#include "training/setup.h"
#include "training/text.h"

namespace training {

Run::Run(tandem::World& world, Flags flags, RunOptions options)
    : world_(world),
      flags_(std::move(flags)),
      options_(std::move(options)),
      learning_rate_(flags_, options_.default_lr),
      schedule_(learning_rate_.describe()),
      report_(world.rank() == 0, flags_.out, flags_.steps, options_.items) {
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
  }
  if (!flags_.export_to.empty())
    tandem::prepare_export(world, flags_.export_to, {.files = options_.files});
  if (!flags_.trace.empty() && world.rank() == 0) check_trace();
}

void Run::check_trace() const {
  namespace fs = std::filesystem;
  std::error_code ignored;
  if (fs::is_directory(flags_.trace, ignored))
    throw tandem::Error("--trace '", flags_.trace, "' is a folder; name a file");
  auto folder = fs::absolute(flags_.trace).parent_path();
  while (!fs::exists(folder, ignored) && folder.has_relative_path()) folder = folder.parent_path();
  if (!fs::is_directory(folder, ignored) || access(folder.c_str(), W_OK) != 0) {
    throw tandem::Error("--trace '", flags_.trace, "' cannot be written, since '", folder.string(),
                        "' is no writable folder");
  }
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
  const auto saved = checkpoints_->resume(
      {.weights_only = flags_.eval_only, .allow_changes = flags_.allow_changes});
  step_ = saved.value_or(0);
  if (flags_.eval_only && !saved) {
    const auto problem = "--out '" + flags_.out + "' has no checkpoint";
    if (!flags_.export_to.empty()) throw tandem::Error(problem, " to export");
    if (world_.rank() == 0) tandem::log::warning(problem + ", so this is the model as it starts");
  }
  if (flags_.eval_only) return saved.has_value();

  report_.start_after(step_);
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
  if (step_ + 1 == first_traced_ && !(flags_.trace.empty() && flags_.out.empty()))
    trace_.emplace(world_);
  step_start_ = Clock::now();
  waited_before_ = loader_->wait_seconds();
  ++step_;
  for (auto& group : optimizer_->param_groups()) group.options().set_lr(learning_rate_.at(step_));
}

void Run::write_trace() {
  if (!trace_) return;
  if (!flags_.trace.empty()) trace_->write(flags_.trace);
  if (!flags_.out.empty() && world_.rank() == 0)
    trace_->write_own(std::filesystem::path(flags_.out) / "timeline.json");
  trace_.reset();
}

bool Run::is_due(std::int64_t interval) const {
  return step_ == flags_.steps || (interval > 0 && step_ % interval == 0);
}

bool Run::end_step(const tandem::StepStats& stats, const Validate& validate) {
  StepMetrics metrics{step_, stats.loss(), stats.grad_norm(), learning_rate_.at(step_),
                      stats.skipped()};
  measure_memory(world_, metrics);  // on a GPU this also waits for the update
  if (metrics.peak_device_mib && flags_.register_buffers) {  // which libtorch does not see
    const auto memory = engine_->memory();
    *metrics.peak_device_mib +=
        static_cast<double>(memory.buffers + memory.root_buffers) / (1 << 20);
  }
  metrics.step_ms = std::chrono::duration<double, std::milli>(Clock::now() - step_start_).count();
  metrics.data_wait_ms = 1000 * (loader_->wait_seconds() - waited_before_);
  metrics.items_per_s = 1000 * stats.weight() / metrics.step_ms;
  if (const auto peak = tandem::peak_flops(world_, engine_->compute_dtype());
      peak && options_.flops_per_item > 0)
    metrics.mfu = metrics.items_per_s * options_.flops_per_item / (*peak * world_.size());
  metrics.exposed_comm_ms = 1000 * stats.exposed_communication_seconds();
  const auto traced_steps = flags_.trace.empty() ? 1 : flags_.trace_steps;
  if (step_ == std::min(first_traced_ + traced_steps - 1, flags_.steps)) write_trace();
  if (validate && is_due(flags_.eval_every)) metrics.validation = validate();
  report_.add(metrics);
  if (!checkpoints_ || flags_.no_save) return true;

  const auto save = [&] {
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

int Run::train(const std::function<void(tandem::Step&)>& accumulate, const Validate& validate) {
  int status = 0;
  if (flags_.eval_only) {
    if (!validate) throw tandem::Error("--eval-only has no data to validate on");
    report_.add_validation(step_, validate());
  } else {
    for (auto& step : *loader_) {
      begin_step();
      accumulate(step);
      if (end_step(engine_->step(*optimizer_), validate)) continue;
      status = tandem::kPreemptedStatus;
      break;
    }
  }
  if (!flags_.trace.empty() && (first_traced_ == 0 || step_ < first_traced_) && world_.rank() == 0)
    tandem::log::warning("--trace was not written, since the run took too few steps");
  if (status == 0) finish();
  return status;
}

void Run::finish() {
  if (checkpoints_) checkpoints_->wait();
  if (flags_.export_to.empty()) return;
  tandem::export_weights(*engine_, flags_.export_to,
                         {.dtype = dtype_named(flags_.export_dtype), .files = options_.files});
  if (!flags_.eval_only) report_.say("exported to " + flags_.export_to);
}

}  // namespace training
