#pragma once

#include <torch/optim/optimizer.h>

#include <memory>
#include <vector>

namespace tandem {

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

namespace detail {

/// An optimizer that divides, skips and updates in one pass, without a wait for the device.
class FusedOptimizer : public torch::optim::Optimizer {
 public:
  /// Throws: only `Engine::step` can step it.
  at::Tensor step(LossClosure closure = nullptr) override;
  /// These throw: an archive would hold one rank's part of the state.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

  /// Updates the slices that have gradients, dividing those by `divisor`, unless `skip` is 1.
  virtual void update(const at::Tensor& divisor, const at::Tensor& skip) = 0;

 protected:
  FusedOptimizer(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                 std::unique_ptr<torch::optim::OptimizerOptions> defaults);

  /// The state of `slice`: `moments` tensors like it, then its step count. They start as zeros.
  const std::vector<at::Tensor>& state_of(const at::Tensor& slice, int moments);
};

}  // namespace detail

/// `torch::optim::AdamW`, fused. Its groups hold `torch::optim::AdamWOptions`, so libtorch's
/// schedulers work on it. All calls are local.
class AdamW final : public detail::FusedOptimizer {
 public:
  explicit AdamW(std::vector<at::Tensor> slices, const AdamWOptions& options = {});
  /// Groups without options of their own take `defaults`.
  explicit AdamW(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                 const AdamWOptions& defaults = {});
  void add_group(std::vector<at::Tensor> slices, const AdamWOptions& options);

 private:
  void update(const at::Tensor& divisor, const at::Tensor& skip) override;
};

/// `torch::optim::SGD` without dampening, fused. Its groups hold `torch::optim::SGDOptions`.
/// All calls are local.
class SGD final : public detail::FusedOptimizer {
 public:
  explicit SGD(std::vector<at::Tensor> slices, const SGDOptions& options = {});
  /// Groups without options of their own take `defaults`.
  explicit SGD(const std::vector<torch::optim::OptimizerParamGroup>& groups,
               const SGDOptions& defaults = {});
  void add_group(std::vector<at::Tensor> slices, const SGDOptions& options);

 private:
  void update(const at::Tensor& divisor, const at::Tensor& skip) override;
};

}  // namespace tandem
