#pragma once

#include <torch/optim/optimizer.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace tandem {
namespace detail {
struct OptimizerPlacement;
}

struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
};

struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

/// Names an optimizer's state, so that checkpoints can save it and resume it on any number of
/// ranks. Names consist of letters, digits, '_' and '-'.
struct OptimizerSchema {
  /// Such as "AdamW". `resume` refuses the state of another algorithm.
  std::string algorithm;
  /// The tensors that are kept for each slice, such as "exp_avg". They have the slice's size and
  /// dtype, and start as zeros.
  std::vector<std::string> state;
  /// More such tensors, which only some options need; see `Optimizer::needs_state`. One that a
  /// checkpoint lacks starts as zeros.
  std::vector<std::string> optional_state;
  /// Whether each slice also has a count of its updates.
  bool counts_steps = true;
};

/// One of this rank's slices in an update, or a piece of one. Its tensors are on the device, and
/// fp32 whatever the engine's `state_dtype`. Change them in place.
struct OptimizerSlice {
  at::Tensor weights;
  at::Tensor gradient;
  /// The schema's `state`, then its `optional_state`, which is undefined where it is not needed.
  std::vector<at::Tensor> state;
  /// The count of its updates, as an fp32 scalar on the device. Undefined unless `counts_steps`.
  at::Tensor steps;
};

/// The base of optimizers that `Engine::step` runs and `Checkpoints` saves by their schema. All
/// calls are local.
///
/// Derive from `ElementwiseOptimizer`, unless your update must not wait for the device.
///
/// For offloaded slices it takes its state's host memory when it is constructed, and throws if
/// there is too little.
class Optimizer : public torch::optim::Optimizer {
 public:
  /// Throws: only `Engine::step` can step it.
  at::Tensor step(LossClosure closure = nullptr) override;
  /// These throw: an archive would hold one rank's part of the state.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

  const OptimizerSchema& schema() const { return schema_; }
  /// Whether a group with these options needs the optional state `name`. By default it does.
  virtual bool needs_state(const std::string& name,
                           const torch::optim::OptimizerOptions& options) const;

  /// `Engine::step` calls this, with two fp32 scalars on the device. If `skip` is 1 it must change
  /// nothing. If it is 0 it must divide the gradients by `divisor`, which normalises and clips
  /// them, add 1 to the step counts, and update the weights.
  ///
  /// With offloading or a bf16 state it is called many times in a step, each time for other pieces
  /// of the slices. So keep nothing from call to call but the schema's state and step counts.
  /// Unless it skips, each call must then ask `slices_to_update` for every group, and change only
  /// what that returns. If it does not ask, `Engine::step` throws and the engine stops.
  virtual void update(const at::Tensor& divisor, const at::Tensor& skip) = 0;

  /// For Tandem's own use.
  detail::OptimizerPlacement& placement() const { return *placement_; }

 protected:
  /// Groups without options of their own take `defaults`. Options are libtorch's, or a class of
  /// your own that derives from `torch::optim::OptimizerCloneableOptions` and has `get_lr` and
  /// `set_lr`.
  Optimizer(OptimizerSchema schema, const std::vector<torch::optim::OptimizerParamGroup>& groups,
            std::unique_ptr<torch::optim::OptimizerOptions> defaults);

  /// The slices of `group` that have a gradient and are not empty. Makes their state if need be.
  /// With offloading or a bf16 state: those pieces of them that this call of `update` is for.
  std::vector<OptimizerSlice> slices_to_update(const torch::optim::OptimizerParamGroup& group);

 private:
  OptimizerSchema schema_;
  std::shared_ptr<detail::OptimizerPlacement> placement_;
};

/// The base for an optimizer of your own that treats each element on its own. It normalises, clips,
/// skips and counts the steps, and leaves you the arithmetic. Like libtorch's own optimizers, it
/// makes `Engine::step` wait for the device.
class ElementwiseOptimizer : public Optimizer {
 protected:
  using Optimizer::Optimizer;

  /// Updates the weights and the state from the gradient, which is normalised and clipped.
  /// `options` are the group's. `step` counts the slice's updates from 1, or is 0 without
  /// `counts_steps`. Ranks have different slices, so call no collective here. With offloading or a
  /// bf16 state a slice may come in several pieces, each with the same `step`.
  virtual void update_slice(const OptimizerSlice& slice,
                            const torch::optim::OptimizerOptions& options, std::int64_t step) = 0;

 private:
  void update(const at::Tensor& divisor, const at::Tensor& skip) override;
};

/// `torch::optim::AdamW`, fused. Its groups hold `torch::optim::AdamWOptions`, so libtorch's
/// schedulers work on it. All calls are local.
class AdamW final : public Optimizer {
 public:
  explicit AdamW(std::vector<at::Tensor> slices, const AdamWOptions& options = {});
  /// Groups without options of their own take `defaults`.
  explicit AdamW(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                 const AdamWOptions& defaults = {});
  void add_group(std::vector<at::Tensor> slices, const AdamWOptions& options);

 private:
  bool needs_state(const std::string& name,
                   const torch::optim::OptimizerOptions& options) const override;
  void update(const at::Tensor& divisor, const at::Tensor& skip) override;
};

/// `torch::optim::SGD` without dampening, fused. Its groups hold `torch::optim::SGDOptions`.
/// All calls are local.
class SGD final : public Optimizer {
 public:
  explicit SGD(std::vector<at::Tensor> slices, const SGDOptions& options = {});
  /// Groups without options of their own take `defaults`.
  explicit SGD(const std::vector<torch::optim::OptimizerParamGroup>& groups,
               const SGDOptions& defaults = {});
  void add_group(std::vector<at::Tensor> slices, const SGDOptions& options);

 private:
  bool needs_state(const std::string& name,
                   const torch::optim::OptimizerOptions& options) const override;
  void update(const at::Tensor& divisor, const at::Tensor& skip) override;
};

}  // namespace tandem
