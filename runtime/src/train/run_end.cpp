// The end of a TrainingRun: the choice of its weights, their checks and the exports.
#include <filesystem>
#include <vector>

#include "checkpoint/folder.h"
#include "checkpoint/health.h"
#include "engine/state_dict.h"
#include "io/output_folder.h"
#include "io/text.h"
#include "tandem/models/expert_layout.h"
#include "tandem/train/setup.h"
#include "tandem/weights.h"
#include "train/run.h"
#include "world_state.h"

namespace tandem::detail {

void TrainingRun::finish() {
  if (checkpoints_) checkpoints_->wait();
  if (flags_.keep_best && !flags_.eval_only) turn_to_best();
  if (!flags_.eval_only) check_weights(engine_);
  // A single one may be an ordinary overflow, in a job that resumed just before the end.
  if (updates_ == 0 && skipped_ > 1) {
    throw Error("all ", skipped_, " steps since resuming were skipped, so this job has ",
                "trained nothing. If the run has diverged, resume with --rollback");
  }

  const auto dtype = train::dtype_named(flags_.export_dtype);
  std::vector<std::string> spared;
  write_export(flags_.export_adapter, "the adapter ", spared, [&](const std::string& folder) {
    auto adapter = options_.adapter;
    adapter.dtype = dtype;
    adapter.files = options_.files;
    models::export_adapter(engine_, *model_, folder, adapter);
  });
  write_export(flags_.export_to, "", spared, [&](const std::string& folder) {
    ExportOptions what{.dtype = dtype, .files = options_.files};
    if (flags_.export_experts == "separate") what.parts = models::separate_experts(what.files);
    export_weights(engine_, folder, what);
  });
  if (!spared.empty()) throw Error("the run has diverged, so ", join(spared, "; "));
}

bool TrainingRun::exports() const {
  return !flags_.export_to.empty() || !flags_.export_adapter.empty();
}

void TrainingRun::turn_to_best() {
  if (!best_.step()) {
    if (!exports()) return;
    throw Error(
        "--keep-best has no checkpoint to export, since no step has had a finite validation with "
        "it; leave it out to export the last");
  }
  report_.say("the best checkpoint is that of " + best_.describe());
  if (!exports() || best_.step() == step_) return;
  // What has changed since that step was allowed when the run resumed with it.
  earlier_step_ = checkpoints_->resume(
      {.weights_only = true, .allow_changes = true, .optional = {kEmaEntry}, .best = true});
}

void TrainingRun::write_export(const std::string& folder, const char* what,
                               std::vector<std::string>& spared,
                               const std::function<void(const std::string&)>& write) {
  if (folder.empty()) return;
  const bool spares_earlier = would_ruin_an_export(folder);
  const auto place =
      spares_earlier ? std::filesystem::weakly_canonical(folder).string() + ".diverged" : folder;
  if (ema_) {
    evaluate([&] { write(place); });
  } else {
    write(place);
  }
  if (spares_earlier) {
    spared.push_back(
        concat("the export in '", folder, "' stays, and these weights are in '", place, "'"));
  } else if (!flags_.eval_only) {
    report_.say(concat("exported ", what, "to ", folder));
  }
}

bool TrainingRun::would_ruin_an_export(const std::string& folder) {
  bool ruins = false;
  world_.state()->host().all_or_none("export", [&] {
    if (world_.rank() != 0 || !holds_export(folder)) return;
    ruins = StateDict(engine_).update_state().history.has_diverged();
    // The checkpoints also show a ruinous last update, if one of them is of these weights.
    if (ruins || !checkpoints_ || flags_.no_save || flags_.rollback) return;
    auto items = CheckpointFolder(std::filesystem::path(flags_.out) / "checkpoints").list();
    if (earlier_step_)
      std::erase_if(items, [&](const auto& item) { return item.step > earlier_step_; });
    ruins = !Health::of(paths_of(items)).divergence.empty();
  });
  return max_over_ranks(world_, {ruins ? 1.0 : 0.0})[0] > 0;
}

}  // namespace tandem::detail
