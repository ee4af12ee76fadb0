// The start of a TrainingRun: from pretrained weights, or from its newest checkpoint.
#include <string>
#include <utility>

#include "io/text.h"
#include "tandem/log.h"
#include "train/description.h"
#include "train/run.h"
#include "train/saved_run.h"
#include "world_state.h"

namespace tandem::detail {
namespace {

constexpr const char* kAuxLossEntry = "aux-loss";

bool has_saved(World& world, const std::string& out, const char* entry) {
  const auto kind = world.rank() == 0 ? saved_kind(out, entry) : "";
  return !world.state()->host().broadcast("resume", kind).empty();
}

}  // namespace

// No flag allows this change, since the one has no use for the other's state. Only Muon leaves a
// setting, so runs with AdamW or a program's own optimizer have none.
void TrainingRun::keep_optimizer() {
  constexpr const char* kSetting = "tandem/optimizer";
  if (flags_.eval_only) return;
  const bool has_muon = flags_.optimizer == "muon";
  if (has_muon) options_.settings[kSetting] = flags_.optimizer;
  world_.state()->host().all_or_none("resume", [&] {
    if (world_.rank() != 0 || saved_kind(flags_.out, "optimizer").empty()) return;
    const bool had_muon = saved_setting(flags_.out, kSetting) == "muon";
    if (had_muon == has_muon) return;
    const char* saved = had_muon ? "muon" : "adamw";
    throw Error("--optimizer is ", flags_.optimizer, ", but the run in '", flags_.out,
                "' has the state of ", saved, ". Resume with --optimizer ", saved,
                "; or export its weights, and start a new run from those");
  });
}

// A resume compares the frozen weights with those that the run had, so they come first.
bool TrainingRun::load_and_resume() {
  const auto& load = task_.callbacks.load_weights;
  const bool has_frozen = !engine_.frozen_parameters().empty();
  if (load && has_frozen) load(engine_);
  const bool resumed = resume();
  if (load && !has_frozen && !resumed) load(engine_);
  return resumed;
}

bool TrainingRun::resume() {
  const auto schedule =
      task_.callbacks.learning_rate ? "the program's own" : learning_rate_.describe();
  schedule_ = schedule;
  const auto aux_loss = describe_aux_loss(flags_.aux_loss);
  aux_loss_ = aux_loss;
  if (!checkpoints_) return false;
  checkpoints_->track("model", engine_);
  checkpoints_->track("optimizer", *optimizer_);
  checkpoints_->track("loader", loaders_.training);
  checkpoints_->track("schedule", schedule_);
  if (flags_.aux_loss || has_saved(world_, flags_.out, kAuxLossEntry))
    checkpoints_->track(kAuxLossEntry, aux_loss_);
  if (ema_) ema_->track(*checkpoints_, kEmaEntry);
  // A job without --keep-best hands the record on, for a later one that has it again.
  if (flags_.keep_best || has_saved(world_, flags_.out, BestValidation::kEntry))
    checkpoints_->track(BestValidation::kEntry, best_.record());
  if (task_.callbacks.track) task_.callbacks.track(*checkpoints_);
  const bool takes_best = flags_.keep_best && flags_.eval_only;
  const auto saved =
      checkpoints_->resume({.weights_only = flags_.eval_only,
                            .allow_changes = flags_.allow_changes,
                            .rollback = flags_.rollback,
                            .optional = {kEmaEntry, BestValidation::kEntry, kAuxLossEntry},
                            .best = takes_best});
  step_ = saved.value_or(0);
  if (takes_best) earlier_step_ = saved;
  if (!flags_.eval_only) {
    report_.start_after(step_, checkpoints_->rolled_back());
    announce_resume(saved.has_value(), std::exchange(schedule_, schedule),
                    std::exchange(aux_loss_, aux_loss));
  } else if (saved) {
    // This job's own files follow from its data, on which the weights were not trained.
    options_.files = checkpoints_->resumed_files();
  } else {
    const auto problem = "--out '" + flags_.out + "' has no checkpoint";
    if (exports()) throw Error(problem, " to export");
    if (world_.rank() == 0) log::warning(problem + ", so this is the model as it starts");
  }
  if (saved && ema_ && ema_->updates() == 0 && world_.rank() == 0) {
    log::warning(concat("the checkpoint has no moving average, so ",
                        flags_.eval_only ? "its plain weights are used" : "one starts now"));
  }
  return saved.has_value();
}

void TrainingRun::announce_resume(bool resumed, const std::string& earlier_schedule,
                                  const std::string& earlier_aux_loss) {
  if (step_ >= flags_.steps) {
    report_.say(concat("the run is at step ", step_, " already; raise ",
                       flags_.epochs ? "--epochs" : "--steps", " to go on"));
    if (resumed && earlier_schedule != schedule_) {
      report_.say("its learning rate was " + earlier_schedule +
                  "; to train with another, use a new --out");
    }
  } else if (resumed) {
    report_.say(concat("resuming after step ", step_));
    if (earlier_schedule != schedule_)
      report_.say("the learning rate was " + earlier_schedule + "; it is now " + schedule_);
    if (earlier_aux_loss != aux_loss_)
      report_.say("the auxiliary loss was " + earlier_aux_loss + "; it is now " + aux_loss_);
  }
  if (flags_.keep_best && best_.forget_if_incomparable())
    report_.say("the validation has changed, so the next one counts as the best so far");
}

}  // namespace tandem::detail
