#pragma once

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "tandem/checkpoints.h"
#include "tandem/data_loader.h"
#include "tandem/engine.h"
#include "tandem/model_costs.h"
#include "tandem/models/adapter.h"
#include "tandem/train/data.h"
#include "tandem/train/ema.h"
#include "tandem/train/flags.h"
#include "tandem/train/loss.h"
#include "tandem/train/report.h"

namespace tandem::train {

/// The validation metric by which --keep-best compares checkpoints.
struct BestMetric {
  /// With or without "val_".
  std::string metric = "loss";
  /// Whether higher is better.
  bool highest = false;
};

struct TrainerOptions {
  /// What the throughput counts. Any name but "samples" means the loss's weight, except that
  /// "tokens" are those of `Step::tokens`, prompts included, if the data has that.
  std::string items = "samples";
  /// Of forward and backward, for the MFU; 0 if unknown.
  double flops_per_item = 0;
  /// In its place where "tokens" are those of `Step::tokens`: a token's in a sample of this length.
  std::function<double(std::int64_t length)> flops_per_token;
  /// What must not change on resuming, by name, beside the data, the seed and the batch.
  std::map<std::string, std::string> settings;
  /// The contents, by name, of files that go with the weights, in checkpoints and exports.
  std::map<std::string, std::string> files;
  /// The files and folders that the run reads, which no output may replace.
  std::vector<std::string> inputs;
  /// With these, running out of memory names the flags that would make the run fit.
  ModelCosts costs;
  /// For --ema. The flags decide `decay` and `warmup`.
  EmaOptions ema;
  BestMetric best;
  /// For --export-adapter. The flags decide `dtype`, and the above `files`.
  models::AdapterOptions adapter;
  /// The tensors that the optimizer keeps for each weight, unless --optimizer is muon. With
  /// `costs`, a run whose offloaded state does not fit on the host is refused before the model is
  /// built.
  int moments = 2;
};

/// A program's own code in a run; each may be empty. All ranks call them, in this order.
struct Callbacks {
  /// In place of `make_optimizer`'s AdamW, so --optimizer muon is then refused. Its first group
  /// gets the schedule's learning rate, and the others keep their ratio to the first.
  std::function<std::shared_ptr<torch::optim::Optimizer>(Engine&)> optimizer;
  /// In place of the flags' schedule. Steps count from 1.
  std::function<double(std::int64_t step)> learning_rate;
  /// With --out, adds the program's own state to what is saved and resumed.
  std::function<void(Checkpoints&)> track;
  /// Before the first step or --eval-only, with the weights that the run starts or goes on from.
  std::function<void(bool resumed)> on_start;

  std::function<void(std::int64_t step)> before_step;
  /// After the step's last backward. To read or change gradients, call `finish_gradients`.
  std::function<void(std::int64_t step)> before_update;
  /// After the update. On a GPU, reading the figures waits for the step; `on_report` does not.
  std::function<void(std::int64_t step, const StepStats&)> after_step;

  /// In place of the mean loss over the validation data, whose loader is at its start. Like the
  /// next, it runs inside `Trainer::evaluate`, and its time is charged to no step.
  std::function<Metrics(DataLoader&)> validate;
  /// At each validation, even without data for one. It may add metrics, or draw samples. It
  /// comes before that step's save, so try it on a short run first.
  std::function<void(Metrics&)> on_validation;
  /// With each step's line of metrics.jsonl; on a GPU, once the next step is queued. It also runs
  /// while an error ends the job, so it must not communicate.
  std::function<void(const StepMetrics&)> on_report;

  /// Out of that order, it comes before `on_start`. It loads pretrained weights, and is left out if
  /// a checkpoint has them all. Frozen weights are in none, so with those it also runs on a resume.
  std::function<void(Engine&)> load_weights;
};

/// All that surrounds the steps of training: loaders, the engine and the optimizer, learning rates,
/// accumulation, validation, metrics, a moving average, checkpoints, pre-emption and the export.
///
/// Construct it, build the model with `shard`, and call one of the `fit` functions, once. All ranks
/// make every call but the local ones.
class Trainer {
 public:
  /// Claims --out and checks the other outputs, so that mistakes show before the model is built.
  /// Seeds libtorch with --seed.
  Trainer(World& world, const Flags& flags, const Data& data, TrainerOptions options = {});
  ~Trainer();
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  /// `engine().shard(module)`, which recomputes the first units as --recompute says.
  template <typename Module>
  auto shard(Module module) {
    return build([&] { return engine().shard(std::move(module), next_unit()); });
  }
  /// Returns what `make` does. If that runs out of memory, the error says why, as in `fit`.
  template <typename Make>
  auto build(const Make& make) {
    try {
      return make();
    } catch (...) {
      rethrow_explained();
    }
  }

  /// Attaches `model` unless it is attached, resumes from --out, takes the remaining steps and
  /// exports; with --eval-only it validates in place of the steps. With --keep-best, an export and
  /// --eval-only take the best checkpoint, whose weights then stay in the model. `loss` runs
  /// forward on one micro-batch. Returns the status to exit with: 0, or `kPreemptedStatus`.
  int fit(torch::nn::Module& model, const std::function<Loss(const Batch&)>& loss,
          const Callbacks& callbacks = {});
  /// The same for a `loss` that runs several micro-batches through each layer before the next, as
  /// `nn::by_layer` does. It gets those of a whole step if `Flags::accumulate_by` is "layer", and
  /// else one at a time. Losses by sample are those of the micro-batches in turn.
  int fit_by_layer(torch::nn::Module& model,
                   const std::function<Loss(const std::vector<Batch>&)>& loss,
                   const Callbacks& callbacks = {});
  /// The same where `accumulate` calls `engine().backward` itself, and heeds `Batch::weights`.
  /// Validation data needs `Callbacks::validate`.
  int fit_manually(torch::nn::Module& model, const std::function<void(Step&)>& accumulate,
                   const Callbacks& callbacks = {});

  // These add to a metric of the step under way, or in a validation to "val_KEY". It reaches the
  // log, metrics.jsonl and TensorBoard, and waits for no device. They are local, but in each step
  // all ranks use the same keys, in the same order.
  /// A mean over micro-batches and ranks. The tensors are shaped like those of a `Loss`, and values
  /// by sample belong in the loss function. A single value needs no weight.
  void record(const std::string& key, const at::Tensor& values, const at::Tensor& weights = {});
  void record(const std::string& key, double value);
  /// A sum over micro-batches and ranks, as a whole number. On split sequences, count what is in
  /// this rank's part: all ranks of a group have the same samples.
  void record_count(const std::string& key, const at::Tensor& count);

  /// Runs `function` as a validation runs, between steps or after `fit`: without gradients, in
  /// evaluation mode, with the moving average if there is one, and with BatchNorm's statistics
  /// averaged over the ranks. It draws the same random numbers each time, and training's go on
  /// afterwards as if it had not run.
  void evaluate(const std::function<void()>& function);
  /// Makes the step under way the last: it is validated and saved, and the weights are exported.
  /// From `on_report` that is a later step than the reported one. Local: one rank is enough.
  void stop();

  // These are local.
  Engine& engine();
  /// With `steps` set by --epochs, if that is used.
  const Flags& flags() const;
  /// The step under way, from 1, or else the last that was taken.
  std::int64_t step() const;
  /// Prints a line on rank 0, above the progress bar.
  void say(const std::string& line);

 private:
  class State;

  UnitOptions next_unit();
  [[noreturn]] void rethrow_explained();

  std::unique_ptr<State> state_;
};

}  // namespace tandem::train
