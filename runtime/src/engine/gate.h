#pragma once

#include <torch/csrc/autograd/function.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "engine/recomputation.h"
#include "engine/unit.h"

namespace tandem::detail {

/// The autograd node over a call's outputs. Nodes run in the reverse of their creation, so it runs
/// before any node of that call, and has the unit's weights gathered again.
///
/// Ordinarily it passes gradients on as they are. The gate of a recomputed call leads to the call's
/// inputs instead, and runs the call and its backward itself.
class Gate final : public torch::autograd::Node {
 public:
  /// Replaces those of `outputs` that require a gradient with tensors behind a new gate. `inputs`
  /// and `first_node` are the call's, and `recomputation` is null unless it is recomputed.
  static void install(const UnitHandle& handle, const Tensors& inputs,
                      const std::vector<at::Tensor*>& outputs, std::uint64_t first_node,
                      std::unique_ptr<Recomputation> recomputation);

  Gate(UnitHandle handle, torch::autograd::edge_list edges,
       std::unique_ptr<Recomputation> recomputation);

  std::string name() const override;
  Unit& unit() const { return *handle_.unit(); }
  PassDriver& driver() const { return handle_.driver(); }
  /// Throws if a backward through this gate could not give the right gradients.
  void check_usable() const;

 private:
  torch::autograd::variable_list apply(torch::autograd::variable_list&& gradients) override;

  UnitHandle handle_;
  std::uint64_t weights_version_;
  std::unique_ptr<Recomputation> recomputation_;
  /// For each of the call's output tensors, whether it is behind the gate.
  std::vector<bool> gated_;
  bool has_run_ = false;
};

}  // namespace tandem::detail
