#pragma once

#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "optim/state_codec.h"
#include "support/own_adam.h"
#include "support/twins.h"
#include "tandem/optim.h"

// For comparing the bits of runs with different options.
namespace tandem::test {

using MakeOptimizers = std::function<std::vector<Optimizer>(const Tensors& slices)>;

inline std::vector<Optimizer> one_adamw(const Tensors& slices) {
  return {std::make_shared<AdamW>(slices, AdamWOptions{.lr = 0.01})};
}

inline std::vector<Optimizer> one_own_adam(const Tensors& slices) {
  return {std::make_shared<OwnAdam>(slices, torch::optim::AdamOptions(0.01))};
}

/// Neighbouring slices have 3, 0, 2, 1 and 2 state tensors, and then one has no optimizer.
inline std::vector<Optimizer> mixed_optimizers(const Tensors& slices) {
  std::vector<Tensors> sets(6);
  for (std::size_t i = 0; i < slices.size(); ++i) sets[i % sets.size()].push_back(slices[i]);
  const auto adamw = std::make_shared<AdamW>(sets[2], AdamWOptions{.lr = 0.01});
  adamw->add_param_group({sets[0], std::make_unique<torch::optim::AdamWOptions>(
                                       torch::optim::AdamWOptions(0.02).amsgrad(true))});
  const auto sgd = std::make_shared<SGD>(sets[1], SGDOptions{.lr = 0.01});
  sgd->add_group(sets[3], {.lr = 0.01, .momentum = 0.9, .weight_decay = 0.1, .nesterov = true});
  return {adamw, sgd, one_own_adam(sets[4]).front()};
}

/// An engine, its model and its optimizers. Equal calls see equal inputs.
class ShortRun {
 public:
  /// Without `has_units`, all of the model is in the root.
  explicit ShortRun(const EngineOptions& options, const MakeOptimizers& make = one_adamw,
                    const Build& build = with_head, bool has_units = true)
      : engine(world(), options),
        net(std::make_shared<Net>(has_units ? &engine : nullptr, false, options.compute_dtype)) {
    torch::manual_seed(1);
    build(*net);
    engine.attach(*net);
    optimizers = make(engine.parameters());
  }

  /// Through the head and the listed layers, or all. The loss is multiplied by `factor`.
  void backward(const std::vector<int>& layers = {}, double factor = 1) {
    torch::manual_seed((100 * ++passes_) + world().rank());
    engine.backward(score(net->through(net->input().mm((*net)["head"]), layers)) * factor, 3);
  }
  StepStats step() {
    std::vector<torch::optim::Optimizer*> all;
    all.reserve(optimizers.size());
    for (const auto& each : optimizers) all.push_back(each.get());
    return engine.step(all);
  }

  /// What the optimizers keep for a slice; empty if that is nothing.
  detail::SliceState state_of(const Tensor& slice) const {
    for (const auto& each : optimizers) {
      const auto found = each->state().find(slice.unsafeGetTensorImpl());
      const auto codec = detail::state_codec(*each);
      if (codec && found != each->state().end()) return codec->read(*found->second);
    }
    return {};
  }
  /// Copies of this rank's slices, each followed by its state and its step count.
  Tensors snapshot() const {
    Tensors all;
    for (const auto& slice : engine.parameters()) {
      const auto state = state_of(slice);
      all.push_back(slice);
      all.insert(all.end(), state.tensors.begin(), state.tensors.end());
      all.push_back(state.steps);
    }
    std::erase_if(all, [](const Tensor& each) { return !each.defined(); });
    for (auto& each : all) each = each.detach().cpu().clone();
    return all;
  }
  /// The whole parameters, in fp32.
  Tensors weights() {
    std::map<std::string, Tensor> by_name;
    engine.edit(*net, [&](const std::string& name, Tensor& values) {
      by_name[name] = values.detach().cpu().clone();
    });
    Tensors all;
    for (const auto& [name, values] : by_name) all.push_back(values);
    return all;
  }

  Engine engine;
  std::shared_ptr<Net> net;
  std::vector<Optimizer> optimizers;

 private:
  int passes_ = 0;
};

}  // namespace tandem::test
