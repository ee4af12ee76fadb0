#pragma once

#include <torch/optim/schedulers/step_lr.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <string>

#include "support/net.h"
#include "tandem/checkpoints.h"
#include "tandem/data_loader.h"

namespace tandem::test {

struct TrainerOptions {
  /// Of the starting weights and the random streams.
  int seed = 0;
  double dropout = 0.3;
  at::ScalarType dtype = at::kFloat;
  int shard_size = 0;
  int weight_buffers = 2;
  at::ScalarType reduce_dtype = at::kFloat;
  /// The default is the fused AdamW.
  std::function<std::unique_ptr<torch::optim::Optimizer>(const Tensors&)> optimizer;
  std::function<void(Net&)> change_model;
  std::int64_t samples = 50;
  LoaderOptions loader = {
      .global_batch = 12, .micro_batch = 2, .steps = 8, .last_batch = LastBatch::kWrap};
  CheckpointOptions checkpoints;
  /// Adds a last layer that is frozen for good, with an adapter, as format 2 needs.
  bool adapts = false;
};

/// A small run with one of everything that a checkpoint holds. The stored checkpoint of each format
/// is of this, so its model and names cannot change.
class Trainer {
 public:
  explicit Trainer(const std::filesystem::path& folder, const TrainerOptions& options = {});

  /// Goes on to the end of the loader's loop, or until `after_step` says no.
  void train(const std::function<bool()>& after_step = {});
  void train_to(std::int64_t last);
  /// An output in evaluation mode, for a fixed input.
  Tensor evaluate();
  /// Copies of all that this rank's further steps depend on, but for the optimizer's state.
  Tensors state() const;

  Engine engine;
  std::shared_ptr<Net> net;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
  std::unique_ptr<torch::optim::StepLR> scheduler;
  DataLoader loader;
  std::int64_t steps = 0;
  double loss_sum = 0;
  /// The samples that this rank had in the last step.
  std::string ids;
  /// A running average of the slice of "head".
  Tensor average;
  std::function<void()> between_micro_batches = [] {};
  Checkpoints checkpoints;

 private:
  Tensor forward(const Tensor& rows) const;
};

}  // namespace tandem::test
