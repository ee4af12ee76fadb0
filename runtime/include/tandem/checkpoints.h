#pragma once

#include <torch/optim/optimizer.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tandem/world.h"

namespace tandem {
class DataLoader;
class Engine;
struct NamedParameter;
namespace detail {
class CheckpointsState;
}

/// For `main` to return when the job has saved and stopped on request, and wants to be run again.
constexpr int kPreemptedStatus = 75;

struct CheckpointOptions {
  /// The newest checkpoints to keep; 0 for all. Unset, it is 2, or more if the job that this one
  /// resumes kept more. While a run's losses are far worse than they were, its last healthy
  /// checkpoint stays too.
  std::optional<int> keep;
  /// Makes SIGUSR1 ask for a stop, for the rest of the process's life; see `stop_requested`.
  bool stop_on_signal = false;
  /// The settings that define this run, as UTF-8 text by name. `resume` refuses other values.
  std::map<std::string, std::string> settings;
  /// The contents, by name, of files that go with the weights, such as config.json. Each checkpoint
  /// holds rank 0's, and `tandem checkpoint export` writes them out.
  std::map<std::string, std::string> files;
  /// On a GPU, pins the host memory for saves in the background, once an optimizer or a slice is
  /// tracked or `stop_requested` is called. Otherwise the first save does. Turn it off in a job
  /// that will not save.
  bool pin_ahead = true;
};

struct ResumeOptions {
  /// A checkpoint or a folder of them to start from, if the run has none of its own yet.
  std::filesystem::path from;
  /// Loads only the weights and buffers of the tracked engines. With `from`, that starts a new run
  /// at step 0, whose own checkpoints are later resumed in full.
  bool weights_only = false;
  /// Makes changed settings and a loader's changed order a warning instead of an error. A loader
  /// whose data set has changed starts at its beginning.
  bool allow_changes = false;
  /// If the run has diverged, takes its last healthy checkpoint in place of the newest. The run's
  /// own later ones stay on the disk under other names, unless `weights_only` leaves them as they
  /// are. A healthy run resumes as usual, so a job may always set it.
  bool rollback = false;
  /// Names that a checkpoint or this job may lack. "ema" also covers all that start with "ema.".
  /// Such an object is loaded if it is both tracked and saved, even with `weights_only`, and left
  /// as it is if it was not saved. One that is saved but not tracked needs `allow_changes`.
  std::vector<std::string> optional;
  /// Takes the checkpoint that `save_best` last saved, in place of the newest, and throws if it is
  /// missing or damaged. It needs `weights_only`. A run that has loaded its own cannot save until
  /// it resumes as usual.
  bool best = false;
};

/// Saves a run's state into a folder that all ranks share, and resumes it on any number of ranks.
///
/// All ranks make every call but the local ones, and construct and destroy it together.
class Checkpoints {
 public:
  /// Makes the folder, and throws if another live job uses it.
  Checkpoints(World& world, const std::filesystem::path& folder, CheckpointOptions options = {});
  /// Waits for a save under way, and ends the job if that fails. While an exception unwinds,
  /// it abandons the save instead.
  ~Checkpoints();
  Checkpoints(const Checkpoints&) = delete;
  Checkpoints& operator=(const Checkpoints&) = delete;

  // These add an object to what is saved and resumed, beside the default random generators. It must
  // stay where it is while `save` and `resume` are called. A name has no slash. They are local, but
  // all ranks track the same names.
  /// Weights, buffers and the loss scale. Of frozen parameters only a fingerprint is saved, and
  /// `resume` refuses other values, even with `allow_changes`: import them before it.
  void track(const std::string& name, Engine& engine);
  /// State, step counts and learning rates, of any `tandem::Optimizer` and of the element-wise ones
  /// in `torch::optim`. Track its engine first.
  void track(const std::string& name, torch::optim::Optimizer& optimizer);
  void track(const std::string& name, torch::optim::LRScheduler& scheduler);
  void track(const std::string& name, DataLoader& loader);
  /// Values of your own. Each rank gets its own back, or rank 0's on another number of ranks.
  void track(const std::string& name, std::int64_t& value);
  void track(const std::string& name, double& value);
  void track(const std::string& name, std::string& value);
  /// Likewise; it is filled in place.
  void track(const std::string& name, const at::Tensor& tensor);
  /// A tensor that is sharded like the slice of `parameter`, such as its running average.
  void track(const std::string& name, const at::Tensor& slice, const NamedParameter& parameter);

  /// Loads the newest undamaged checkpoint and returns its step, or nothing if there is none.
  /// Throws, with nothing changed, if all are damaged or that one does not fit. Call it last before
  /// the training loop, so that nothing draws random numbers in between.
  std::optional<std::int64_t> resume(const ResumeOptions& options = {});
  /// Whether the last `resume` went back past newer checkpoints, for `rollback`. Local.
  bool rolled_back() const;
  /// The `files` of the checkpoint that was resumed, on rank 0, to export with its weights. Local.
  const std::map<std::string, std::string>& resumed_files() const;

  /// Copies this rank's state to host memory, and writes it in the background. Call it between
  /// steps. It begins with `wait`. Offloaded state is written without a copy, and the next step or
  /// edit waits until this rank's part is on the disk. With no room for the copy, `save` does.
  void save(std::int64_t step);
  /// The same, for the run's best checkpoint so far. Beside those that `keep` counts, it stays for
  /// as long as any of them had it as its best, also in later jobs.
  void save_best(std::int64_t step);
  /// The step of the run's last `save_best`, in this job or before the checkpoint that it resumed.
  /// Local.
  std::optional<std::int64_t> best_step() const;
  /// Returns when the last save is committed. Throws on all ranks if it failed. Earlier checkpoints
  /// are then intact, and training and saving may go on.
  void wait();

  /// Whether any rank has had SIGUSR1 since this last returned true. Throws like `wait` if a save
  /// is known to have failed.
  bool stop_requested();

 private:
  std::unique_ptr<detail::CheckpointsState> state_;
};

}  // namespace tandem
