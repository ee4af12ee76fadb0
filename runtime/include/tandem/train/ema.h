#pragma once

#include <torch/nn/module.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "tandem/checkpoints.h"
#include "tandem/engine.h"

namespace tandem::train {

struct EmaOptions {
  /// The share of the average that an update keeps, from 0 to below 1.
  double decay = 0.9999;
  /// After n updates the decay is at most (1 + n) / (10 + n), so that early weights are soon
  /// forgotten. The first update copies the weights either way.
  bool warmup = true;
  /// Averages floating-point buffers too, such as BatchNorm's statistics. Others stay the model's.
  bool buffers = true;
  /// Keeps room for parameters that are frozen now, for a program that will unfreeze them.
  bool frozen = false;
};

/// An exponential moving average of a model's weights, in fp32. A rank holds that of its own
/// slices, 4 bytes for each trained element, on the host if they are offloaded.
class Ema {
 public:
  /// `model` is attached to `engine`, and both outlive the average. Local.
  Ema(Engine& engine, const torch::nn::Module& model, const EmaOptions& options = {});
  Ema(const Ema&) = delete;
  Ema& operator=(const Ema&) = delete;

  /// Moves the average towards the weights, unless `step`, the one just taken, was skipped. It does
  /// not wait for the device, unless the engine offloads. Local, but all ranks call it after the
  /// same steps.
  void update(const StepStats& step);

  /// Runs `function`, such as a validation or `export_weights`, while the model has the averaged
  /// weights and buffers. Before the first update they are the model's own. If `function` throws,
  /// they stay in the model until `swap` is called. All ranks call it.
  void with_average(const std::function<void()>& function);
  /// Exchanges the model's weights and the average, in place. A second call undoes it, and must
  /// come before the next step or save. Slices in bf16 get the nearest value, and both they and the
  /// average come back exactly. All ranks call it.
  void swap();

  /// Adds the average to what `checkpoints` saves, after its engine. With `name` among
  /// `ResumeOptions::optional`, it may also start at a resume, and is loaded with `weights_only`.
  /// Local.
  void track(Checkpoints& checkpoints, const std::string& name = "ema");

  /// How many steps are in the average. On a GPU it waits for them. Local.
  std::int64_t updates() const;
  /// Of this rank's averages. Local.
  std::int64_t bytes() const;

 private:
  /// A parameter or a buffer, and its average.
  struct Averaged {
    /// As checkpoints have it, after the name of the whole.
    std::string key;
    at::Tensor own;
    at::Tensor average;
    /// With no slice for a buffer.
    NamedParameter parameter;
    /// A buffer's own values while the model has the average, which a narrower dtype has rounded.
    at::Tensor set_aside;
  };

  bool has_started(const Averaged& each) const;
  void start_missing();
  void check_can_update() const;
  void update_buffers(const at::Tensor& weight);

  Engine& engine_;
  EmaOptions options_;
  std::vector<Averaged> averaged_;
  std::vector<NamedParameter> left_out_;
  /// The averages of buffers are views of this.
  at::Tensor buffers_;
  at::Tensor updates_;
  /// The keys of all averages, and of those that hold values, each between line ends. A resume may
  /// bring fewer than all.
  std::string keys_ = "\n";
  std::string started_;
  bool is_swapped_ = false;
};

}  // namespace tandem::train
