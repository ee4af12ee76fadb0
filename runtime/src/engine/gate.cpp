#include "engine/gate.h"

#include <torch/csrc/autograd/functions/utils.h>

#include <algorithm>
#include <utility>

#include "engine/graph.h"
#include "engine/make_node.h"
#include "engine/pass_driver.h"

namespace tandem::detail {
namespace {

namespace autograd = torch::autograd;

bool share_storage(const at::Tensor& a, const at::Tensor& b) {
  return a.has_storage() && b.has_storage() && a.is_alias_of(b);
}

}  // namespace

void Gate::install(const UnitHandle& handle, const Tensors& inputs,
                   const std::vector<at::Tensor*>& outputs, std::uint64_t first_node,
                   std::unique_ptr<Recomputation> recomputation) {
  autograd::edge_list edges;
  if (recomputation) {
    // Under a memory budget only some ranks may recompute a call without collectives. Its gate must
    // then lead to the same inputs as the other ranks' graphs do, or the ranks would run different
    // gates.
    for (const auto& input : handle.unit()->options().recompute
                                 ? inputs
                                 : reached_inputs(inputs, outputs, first_node)) {
      edges.push_back(input.defined() && input.requires_grad()
                          ? autograd::impl::gradient_edge(input)
                          : autograd::Edge());
    }
  } else {
    for (const auto* output : outputs) {
      if (output->requires_grad()) edges.push_back(autograd::impl::gradient_edge(*output));
    }
  }
  const auto gate = make_node<Gate>(handle, std::move(edges), std::move(recomputation));

  const at::NoGradGuard no_grad;
  for (auto* output : outputs) {
    gate->gated_.push_back(output->requires_grad());
    if (!output->requires_grad()) continue;
    const bool shared =
        output->use_count() > 1 ||  // the unit has kept it too
        std::ranges::any_of(inputs,
                            [&](const auto& input) { return share_storage(input, *output); }) ||
        std::ranges::any_of(outputs, [&](auto* other) {
          return other != output && share_storage(*other, *output);
        });
    // A detached tensor may be edited in place. If it shares memory, though, the other tensor's
    // history would miss the edit; as a view made by a custom node, autograd refuses it.
    *output = shared ? output->detach().alias() : output->detach();
    autograd::set_history(*output, gate);
    if (shared) {
      autograd::impl::get_view_autograd_meta(*output)->set_creation_meta(
          autograd::CreationMeta::IN_CUSTOM_FUNCTION);
    }
  }
}

Gate::Gate(UnitHandle handle, autograd::edge_list edges,
           std::unique_ptr<Recomputation> recomputation)
    : Node(std::move(edges)),
      handle_(std::move(handle)),
      weights_version_(handle_.driver().weights_version()),
      recomputation_(std::move(recomputation)) {}

std::string Gate::name() const { return "tandem::Gate[" + unit().name() + "]"; }

void Gate::check_usable() const {
  const auto refuse = [&](const char* reason) {
    throw Error("[backward] the loss depends on a call of unit '", unit().name(), "' ", reason);
  };
  if (has_run_) {
    refuse(
        "that an earlier backward has been through. Add the losses and call backward once, or "
        "run forward again; detach what is carried over");
  }
  if (weights_version_ != driver().weights_version()) {
    refuse(
        "from before its weights last changed. Run forward again after a step, edit or load; "
        "detach what is carried over");
  }
  if (recomputation_ && recomputation_->inputs_changed()) {
    refuse(
        "whose input was later edited in place, so that it cannot be recomputed. Write x = x + "
        "y for x += y, or turn recompute off for this unit");
  }
}

autograd::variable_list Gate::apply(autograd::variable_list&& gradients) {
  driver().enter_gate(unit());
  has_run_ = true;
  if (!recomputation_) return std::move(gradients);

  Tensors all;
  auto gradient = gradients.begin();
  for (const bool gated : gated_) all.push_back(gated ? std::move(*gradient++) : at::Tensor());
  return std::exchange(recomputation_, nullptr)->backward(unit(), all);
}

}  // namespace tandem::detail
