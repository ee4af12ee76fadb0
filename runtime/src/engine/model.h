#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <string>
#include <vector>

#include "engine/former_memory.h"
#include "engine/sharing.h"
#include "engine/unit.h"

namespace tandem::detail {

/// An engine's units, and how they make up the user's model.
class Model {
 public:
  struct NamedTensor {
    std::string name;
    at::Tensor tensor;
  };

  explicit Model(EngineState& engine) : engine_(engine) {}
  ~Model();
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  /// `husk` is the object that `module` was moved from. It is kept, as members may point at it.
  std::shared_ptr<Unit> add_unit(torch::nn::Module& module, std::shared_ptr<torch::nn::Module> husk,
                                 const UnitOptions& options);
  /// Names the units and makes the root. Throws if weights are shared in a way that cannot work.
  void attach(torch::nn::Module& model);

  /// Throws if the model has gained a parameter to train since `attach`.
  void check_complete() const;

  /// Everything that must be the same on all ranks, a line for each thing.
  std::vector<std::string> describe() const;

  /// All units, in the model's order, the root last.
  const std::vector<std::shared_ptr<Unit>>& units() const { return units_; }
  Unit& root() const { return *units_.back(); }
  /// Those that take part in the schedule, by their index.
  std::vector<Unit*> scheduled_units() const;
  /// In the order of the model's `named_parameters()`.
  const std::vector<Parameter*>& parameters() const { return parameters_; }
  /// Buffers and integer parameters.
  const std::vector<NamedTensor>& unsharded() const { return unsharded_; }
  FormerMemory& former_memory() { return former_memory_; }
  const FormerMemory& former_memory() const { return former_memory_; }

 private:
  std::shared_ptr<Unit> make_unit(std::vector<Parameter> parameters, const UnitOptions& options);
  void order_units(const torch::nn::Module& model);
  void name_tensors(const torch::nn::Module& model);

  EngineState& engine_;
  std::weak_ptr<torch::nn::Module> module_;  // empty for a model on the stack
  std::vector<std::shared_ptr<Unit>> units_;
  std::vector<std::shared_ptr<torch::nn::Module>> husks_;
  SharingCheck sharing_;
  FormerMemory former_memory_;
  std::vector<Parameter*> parameters_;
  std::vector<NamedTensor> unsharded_;
};

}  // namespace tandem::detail
