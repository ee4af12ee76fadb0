#pragma once

#include <torch/utils.h>

#include <filesystem>
#include <memory>
#include <string>

#include "checkpoint/stored.h"
#include "support/net.h"
#include "support/own_adam.h"
#include "support/shared_folder.h"
#include "tandem/checkpoints.h"
#include "tandem/fp8.h"
#include "tandem/nn.h"
#include "tandem/optim.h"

// A small run that can have any of offloading, a bf16 state and FP8.
namespace tandem::test::state_options {

constexpr std::int64_t kFp8Width = 32;

inline EngineOptions choice(bool offloads, at::ScalarType state_dtype = at::kFloat,
                            bool fp8 = false) {
  return {.compute_dtype = at::kBFloat16,
          .offload = offloads ? Offload::kOptimizer : Offload::kNone,
          .offload_chunk = 320,
          .state_dtype = state_dtype,
          .rounding_seed = 5,
          .fp8 = fp8,
          .fp8_min_width = 0};
}

struct ModelOptions {
  int seed = 0;
  /// The length of the root's parameter.
  std::int64_t root = 5;
  bool has_own_optimizer = false;
};

/// Two units whose matrices allow FP8. Its steps are the same on every rank.
struct Model {
  explicit Model(const EngineOptions& options, const ModelOptions& own = {})
      : engine(world(), options), net(&engine, false, options.compute_dtype) {
    torch::manual_seed(own.seed);
    net.add("root", {own.root});
    for (int i = 0; i < 2; ++i) {
      const auto layer = make_layer([](LayerImpl& self, const Tensors& x) {
        return Tensors{x[0] + nn::linear(x[0], self["weight"], self["bias"]).tanh()};
      });
      allow_fp8({layer->add("weight", {kFp8Width, kFp8Width})});
      layer->add("bias", {kFp8Width});
      net.push(layer);
    }
    engine.attach(net);
    if (own.has_own_optimizer) {
      optimizer = std::make_unique<OwnAdam>(engine.parameters(), torch::optim::AdamOptions(0.01));
    } else {
      optimizer = std::make_unique<AdamW>(engine.parameters(), AdamWOptions{.lr = 0.01});
    }
  }

  Tensor output() const {
    const auto rows = torch::arange(3 * kFp8Width).sin().view({3, kFp8Width});
    return net.through(rows.to(engine.device(), engine.compute_dtype())) * net["root"][0];
  }
  Tensor evaluate() const {
    const torch::NoGradGuard no_grad;
    return output();
  }
  void train(int steps) {
    for (int i = 0; i < steps; ++i) {
      engine.backward(score(output()));
      engine.step(*optimizer);
    }
  }
  /// Copies of this rank's slices, in fp32 on the host.
  Tensors weights() const {
    Tensors all = engine.parameters();
    for (auto& each : all) each = each.detach().to(at::kCPU, at::kFloat, false, true);
    return all;
  }
  void track(Checkpoints& checkpoints) {
    checkpoints.track("model", engine);
    checkpoints.track("optimizer", *optimizer);
  }

  Engine engine;
  Net net;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
};

struct SavedModel : Model {
  SavedModel(const std::filesystem::path& folder, const EngineOptions& options,
             const ModelOptions& own = {})
      : Model(options, own), checkpoints(world(), folder, {.keep = 0}) {
    track(checkpoints);
  }

  Checkpoints checkpoints;
};

/// The whole weights and optimizer state in a checkpoint, in the order of their names.
inline Tensors state_in(const std::filesystem::path& path) {
  detail::StoredCheckpoint stored(path);
  stored.verify();
  Tensors all;
  for (const auto& [name, tensor] : stored.manifest().tensors) {
    if (tensor.per_rank) continue;
    all.push_back(
        torch::empty({tensor.count()}, tensor.dtype == "BF16" ? at::kBFloat16 : at::kFloat));
    stored.read(tensor, 0, tensor.count(), all.back().data_ptr());
  }
  return all;
}

class StateOptions : public testing::Test {
 protected:
  /// Trains for two steps, and returns the checkpoint.
  std::filesystem::path save_two_steps(const std::string& name,
                                       const EngineOptions& options) const {
    SavedModel run(folder.path() / name, options);
    run.train(2);
    run.checkpoints.save(2);
    return folder.path() / name / "step-00000002";
  }

  SharedFolder folder;
};

}  // namespace tandem::test::state_options
