#pragma once

#include <ATen/ThreadLocalState.h>
#include <torch/nn/module.h>

#include <memory>
#include <utility>
#include <vector>

#include "engine/random_state.h"
#include "tandem/detail/call.h"

namespace tandem::detail {

/// What is needed to run a call again in backward and get the same values, without repeating its
/// side effects on buffers and random generators.
class Recomputation {
 public:
  /// Made just before the first run.
  Recomputation(const torch::nn::Module& module, Tensors inputs, Rerun rerun, at::Device device);

  /// Whether an input has been edited in place since.
  bool inputs_changed() const;
  /// Keeps `token` until `backward` begins, or this is destroyed.
  void hold(std::shared_ptr<void> token) { token_ = std::move(token); }
  /// Has `backward` also run what only outputs without a gradient depend on. Another rank may have
  /// that gradient, and then needs this one in the call's collectives.
  void run_whole_graph() { runs_whole_graph_ = true; }

  /// Runs the call and its backward. `gradients` has an entry for each output tensor, undefined
  /// where there is none. Returns one for each input, likewise.
  Tensors backward(Unit& unit, const Tensors& gradients);

 private:
  struct Buffer {
    at::Tensor tensor;
    at::Tensor other_value;
    std::int64_t version;
  };

  /// Swaps the module's buffers and modes, and the random state, with those kept here.
  void swap_state();

  Tensors inputs_;
  std::vector<std::int64_t> input_versions_;
  Rerun rerun_;
  std::shared_ptr<void> token_;
  bool runs_whole_graph_ = false;
  at::Device device_;
  RandomState random_;
  at::ThreadLocalState settings_;  // autocast, and grad mode
  std::vector<Buffer> buffers_;
  std::vector<std::pair<std::shared_ptr<torch::nn::Module>, bool>> modes_;
};

}  // namespace tandem::detail
