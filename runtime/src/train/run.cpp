#include "train/run.h"

#include <c10/util/ScopeExit.h>
#include <torch/utils.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "io/text.h"
#include "tandem/log.h"
#include "tandem/train/setup.h"
#include "train/description.h"
#include "train/evaluation.h"
#include "train/option_checks.h"
#include "train/tuning.h"

namespace tandem::detail {
namespace {

train::Flags with_steps(train::Flags flags, std::int64_t steps) {
  flags.steps = steps;
  if (flags.keep_best && flags.eval_every == 0) flags.eval_every = (steps + 9) / 10;
  return flags;
}

std::string validation_basis(const train::Flags& flags, const train::Loaders& loaders) {
  return concat(loaders.validation ? loaders.validation->mark().order["data set"] : "", ' ',
                flags.eval_batches * loaders.global_batch, ' ', flags.ema > 0);
}

train::ReportOptions report_options(const train::Flags& flags, const std::string& items) {
  train::ReportOptions options{.folder = flags.out, .steps = flags.steps, .items = items};
  if (flags.progress != "auto") options.bar = flags.progress == "bar";
  return options;
}

// A run's first validation may come just before its first save, which an error here would cost.
train::Metrics last_of_each_key(const train::Metrics& metrics, bool warns) {
  train::Metrics kept;
  for (const auto& [key, value] : metrics) {
    const auto name = key.starts_with("val_") ? key : "val_" + key;
    const auto earlier = std::ranges::find(kept, name, &train::Metrics::value_type::first);
    if (earlier == kept.end()) {
      kept.emplace_back(name, value);
      continue;
    }
    earlier->second = value;
    if (warns)
      log::warning("a validation has two metrics called '" + name + "'; the later one counts");
  }
  return kept;
}

std::vector<double> rates_over_first(const torch::optim::Optimizer& optimizer) {
  std::vector<double> factors;
  for (const auto& group : optimizer.param_groups()) {
    const double first = optimizer.param_groups().front().options().get_lr();
    if (!(first > 0)) {
      throw Error("[Trainer] the optimizer's first group has the learning rate ", first,
                  "; give it a positive one, since the others keep their ratio to it");
    }
    factors.push_back(group.options().get_lr() / first);
  }
  return factors;
}

}  // namespace

TrainingRun::TrainingRun(World& world, const train::Flags& flags, const train::Data& data,
                         train::TrainerOptions options)
    : world_(world),
      loaders_(train::make_loaders(world, flags, data)),
      flags_(with_steps(flags, loaders_.steps)),
      options_(std::move(options)),
      learning_rate_(flags_),
      best_(options_.best, validation_basis(flags_, loaders_)),
      checkpoints_(claim_outputs()),
      report_(world.rank(), report_options(flags_, options_.items)),
      engine_(world, train::engine_options(world, flags_)),
      step_meter_(world),
      validation_meter_(world) {
  check_room_to_offload(engine_, flags_, options_);
  torch::manual_seed(flags_.seed);
}

std::unique_ptr<Checkpoints> TrainingRun::claim_outputs() {
  if (flags_.keep_best && (flags_.out.empty() || (flags_.no_save && !flags_.eval_only)))
    throw Error("--keep-best needs checkpoints; give --out, and leave out --no-save");
  if (!flags_.export_adapter.empty() && options_.adapter.base_model.empty()) {
    throw Error(
        "--export-adapter needs a base with pretrained weights, for peft to load (base_model in "
        "TrainerOptions::adapter); with random ones, use --export");
  }
  std::unique_ptr<Checkpoints> checkpoints;
  if (!flags_.out.empty()) {
    options_.settings.merge(tuning_settings(world_, flags_));
    keep_optimizer();
    checkpoints = std::make_unique<Checkpoints>(
        world_, std::filesystem::path(flags_.out) / "checkpoints",
        CheckpointOptions{.keep = flags_.keep,
                          .stop_on_signal = !flags_.no_save,
                          .settings = options_.settings,
                          .files = options_.files,
                          .pin_ahead = !flags_.no_save && !flags_.eval_only});
  } else if (flags_.rollback) {
    throw Error("--rollback needs --out, the folder of the run");
  }
  train::dtype_named(flags_.export_dtype);  // which would otherwise fail after the last step
  if (flags_.export_experts != "separate" && flags_.export_experts != "stacked")
    throw Error("--export-experts is '", flags_.export_experts, "'; use separate or stacked");
  train::check_outputs(world_, flags_, options_.inputs, options_.files);
  return checkpoints;
}

RunSettings TrainingRun::settings() const {
  return {.engine = train::engine_options(world_, flags_),
          .global_batch = loaders_.global_batch,
          .micro_batch = flags_.micro_batch,
          .recompute = flags_.recompute,
          .by_layer = flags_.accumulate_by == "layer",
          .costs = options_.costs,
          .weight_copies = flags_.ema > 0 ? 1 : 0,
          .context_size = flags_.context_size,
          .muon = flags_.optimizer == "muon"};
}

int TrainingRun::fit(torch::nn::Module& model, Task task) {
  if (model_ != nullptr) throw Error("[Trainer] fit was called twice; make a Trainer for each run");
  if (loaders_.validation && !task.callbacks.validate) {
    throw Error(
        "[Trainer] there is validation data, but no loss function to run on it; set "
        "Callbacks::validate");
  }
  if (task.callbacks.optimizer && flags_.optimizer != "adamw") {
    throw Error("--optimizer is ", flags_.optimizer,
                ", but this program has its own (Callbacks::optimizer); leave the flag out");
  }
  model_ = &model;
  task_ = std::move(task);
  if (flags_.eval_only && !can_validate() && !exports())
    throw Error("--eval-only has no data to validate on");
  if (flags_.keep_best && !can_validate() && !flags_.eval_only)
    throw Error("--keep-best has no data to validate on; give --val-data or --val-fraction");
  if (!engine_.is_attached()) engine_.attach(model);
  check_allows_fp8(engine_);
  check_tuning(flags_, engine_, model);
  set_up_updates();
  const bool resumed = load_and_resume();
  if (task_.callbacks.on_start) task_.callbacks.on_start(resumed);

  const int groups = world_.size() / flags_.context_size;
  const auto share = (loaders_.global_batch + groups - 1) / groups;
  const bool runs_share = flags_.micro_batch == 0 || flags_.accumulate_by == "layer";
  StepProbes probes(world_, engine_, flags_, step_,
                    runs_share ? share : std::min(share, flags_.micro_batch));
  if (flags_.eval_only && can_validate()) report_.add_validation(step_, validate());
  const bool has_ended = flags_.eval_only || take_steps(probes);
  probes.end_job();
  if (!has_ended) {
    report_.say(
        concat("stopped on request; step ", step_, " is saved, and the same command resumes"));
    return kPreemptedStatus;
  }
  finish();
  return 0;
}

void TrainingRun::set_up_updates() {
  const auto& make_own = task_.callbacks.optimizer;
  if (make_own) {
    optimizer_ = make_own(engine_);
  } else if (flags_.eval_only) {  // one with offloaded slices would take its host memory now
    optimizer_ = std::make_shared<AdamW>(std::vector<at::Tensor>());
  } else {
    optimizer_ = train::make_optimizer(engine_, flags_);
  }
  if (!optimizer_) throw Error("[Trainer] Callbacks::optimizer returned null; return an optimizer");
  rate_factors_ = rates_over_first(*optimizer_);
  if (!flags_.eval_only) {
    report_.say(describe_run(world_, engine_,
                             {.moments = make_own ? 0 : 2,
                              .optimizer = optimizer_.get(),
                              .costs = options_.costs,
                              .context_size = flags_.context_size,
                              .aux_loss = flags_.aux_loss}));
  }
  if (!flags_.eval_only && !task_.callbacks.learning_rate && flags_.warmup > flags_.steps &&
      world_.rank() == 0) {
    log::warning(concat("--warmup is longer than the run's ", flags_.steps,
                        " steps, so the learning rate stays below --lr"));
  }
  if (flags_.recompute > 0 && flags_.memory_budget == 0 && engine_.memory().recomputed.empty() &&
      world_.rank() == 0)
    log::warning("--recompute does nothing, since the program made no unit with Trainer::shard");
  if (flags_.ema == 0) return;

  options_.ema.decay = flags_.ema;
  options_.ema.warmup = !flags_.no_ema_warmup;
  const auto bytes = static_cast<double>(ema_.emplace(engine_, *model_, options_.ema).bytes());
  if (flags_.eval_only) return;
  report_.say(concat("validation and export use a moving average of the weights, with decay ",
                     flags_.ema, " and ", format_bytes(bytes), " per rank",
                     engine_.options().offload == Offload::kNone ? "" : " in host memory"));
}

bool TrainingRun::take_steps(StepProbes& probes) {
  // A loss may have many elements for each sample, and its weight then counts those.
  const auto samples = options_.items == "samples" ? loaders_.global_batch : 0;
  StepLog steps(world_, engine_, flags_,
                {samples, options_.flops_per_item, options_.flops_per_token},
                [this](const train::StepMetrics& metrics) {
                  ++(metrics.skipped ? skipped_ : updates_);
                  report_.add(metrics);
                  if (task_.callbacks.on_report) task_.callbacks.on_report(metrics);
                });
  try {
    for (auto& step : loaders_.training) {
      take_step(step, steps, probes);
      if (!save_as_due(steps)) return false;
      if (is_stopping_) break;
    }
  } catch (...) {
    try {
      steps.flush();  // all ranks have queued that step, so it ends whatever has become of them
    } catch (...) {   // NOLINT(bugprone-empty-catch): the first cause is the one to tell
    }
    throw;
  }
  steps.flush();
  if (step_ < flags_.steps) report_.say(concat("the program ended the run after step ", step_));
  return true;
}

void TrainingRun::take_step(Step& step, StepLog& steps, StepProbes& probes) {
  const auto& callbacks = task_.callbacks;
  if (probes.starts_trace(step_ + 1)) steps.flush();  // or it would begin in the step before
  probes.begin_step(++step_);
  steps.begin_step();
  const double waited = loaders_.training.wait_seconds();
  const double rate =
      callbacks.learning_rate ? callbacks.learning_rate(step_) : learning_rate_.at(step_);
  for (std::size_t i = 0; i < rate_factors_.size(); ++i)
    optimizer_->param_groups().at(i).options().set_lr(rate * rate_factors_[i]);

  if (callbacks.before_step) callbacks.before_step(step_);
  task_.accumulate(step);
  if (callbacks.before_update) callbacks.before_update(step_);
  const auto stats = engine_.step(*optimizer_);
  if (ema_) ema_->update(stats);
  if (callbacks.after_step) callbacks.after_step(step_, stats);

  train::StepMetrics known{.step = step_, .lr = rate};
  known.data_wait_ms = 1000 * (loaders_.training.wait_seconds() - waited);
  const auto tokens = step.tokens();
  if (tokens) known.padding = tokens->padding();
  // The loss's weight leaves out prompts, which take as long as answers.
  if (tokens && options_.items == "tokens") steps.count_tokens(*tokens);
  const auto own = step_meter_.take();
  is_stopping_ = compare_ranks(world_, known, wants_stop_);
  auto& metrics = steps.end_step(std::move(known), stats, own);
  const bool has_waited = probes.end_step(step_);
  const bool validates = can_validate() && is_due(flags_.eval_every);
  if (validates) {
    metrics.validation = validate();
    is_best_ = flags_.keep_best && best_.improves(world_, step_, metrics.validation);
    is_stopping_ = max_over_ranks(world_, {wants_stop_ ? 1.0 : 0.0})[0] > 0;
  }
  if (has_waited || validates || world_.device_kind() == DeviceKind::kCpu) steps.flush();
}

bool TrainingRun::save_as_due(StepLog& steps) {
  if (!checkpoints_ || flags_.no_save) return true;
  const auto save = [&] {
    steps.flush();
    report_.sync();  // or a crash could keep the checkpoint and lose lines before it
    if (std::exchange(is_best_, false)) return checkpoints_->save_best(step_);
    checkpoints_->save(step_);
  };
  const bool saved = is_best_ || is_due(flags_.save_every);
  if (saved) save();
  if (!checkpoints_->stop_requested() || is_due(0)) return true;
  if (!saved) save();
  checkpoints_->wait();
  return false;
}

bool TrainingRun::is_due(std::int64_t interval) const {
  return step_ == flags_.steps || is_stopping_ || (interval > 0 && step_ % interval == 0);
}

bool TrainingRun::can_validate() const {
  return loaders_.validation || task_.callbacks.on_validation;
}

train::Metrics TrainingRun::validate() {
  train::Metrics metrics;
  const auto add_recorded = [&] {
    for (auto& each : validation_meter_.take()()) metrics.push_back(std::move(each));
  };
  is_validating_ = true;
  const auto leave = c10::make_scope_exit([this] { is_validating_ = false; });
  evaluate([&] {
    if (auto& loader = loaders_.validation) {
      loader->seek(0);
      metrics = task_.callbacks.validate(*loader);
      add_recorded();
    }
    if (task_.callbacks.on_validation) task_.callbacks.on_validation(metrics);
    add_recorded();
  });
  return last_of_each_key(metrics, world_.rank() == 0);
}

void TrainingRun::evaluate(const std::function<void()>& function) {
  if (model_ == nullptr) throw Error("[Trainer] evaluate was called before fit; call it after");
  if (is_evaluating_) return function();
  is_evaluating_ = true;
  const auto leave = c10::make_scope_exit([this] { is_evaluating_ = false; });
  const auto run_it = [&] { run_evaluation(world_, *model_, flags_.seed, function); };
  if (ema_) return ema_->with_average(run_it);
  run_it();
}

}  // namespace tandem::detail
