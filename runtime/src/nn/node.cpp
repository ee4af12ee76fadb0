#include "nn/node.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <algorithm>
#include <string>
#include <utility>

#include "engine/make_node.h"
#include "kernels/choice.h"
#include "nn/gradient_amax.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

namespace autograd = torch::autograd;

class FusedNode : public autograd::Node {
 public:
  FusedNode(const char* name, const Tensors& inputs, const Tensors& saved, Backward backward,
            NodeKind kind)
      : Node(autograd::collect_next_edges(inputs)),
        name_(name),
        backward_(std::move(backward)),
        kind_(kind) {
    for (const auto& tensor : saved) saved_.emplace_back(tensor, false);
  }

  std::string name() const override { return concat("tandem::nn::", name_); }
  void release_variables() override {
    for (auto& each : saved_) each.reset_data();
  }

 private:
  Tensors apply(Tensors&& gradients) override {
    if (at::GradMode::is_enabled()) {
      throw Error("[", name_, "] it has no second derivative; use libtorch's own operation here");
    }
    if (kind_ != NodeKind::kCollective && std::ranges::none_of(gradients, &at::Tensor::defined))
      return Tensors(num_outputs());
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      // Some of libtorch's derivatives are zeros that have no memory.
      if (gradients[i].defined() && gradients[i]._is_zerotensor())
        gradients[i] = input_metadata(i).zeros_like();
    }
    Tensors saved;
    for (const auto& each : saved_) saved.push_back(each.unpack());
    std::vector<bool> needed(num_outputs());
    for (std::size_t i = 0; i < needed.size(); ++i) needed[i] = task_should_compute_output(i);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    return backward_(saved, gradients, std::move(needed));
  }

  const char* name_;
  std::vector<autograd::SavedVariable> saved_;
  Backward backward_;
  NodeKind kind_;
};

class Fp8Node final : public FusedNode, public AmaxReceiver {
 public:
  using FusedNode::FusedNode;
};

}  // namespace

Tensors as_one_node(const char* name, const Tensors& inputs, const Tensors& saved,
                    const std::function<Tensors()>& forward, Backward backward, NodeKind kind) {
  const bool records = autograd::compute_requires_grad(inputs);
  Tensors outputs;
  {
    const at::NoGradGuard no_grad;
    outputs = forward();
  }
  if (!records) return outputs;
  if (kind == NodeKind::kCastsToFp8) {
    autograd::set_history(outputs,
                          make_node<Fp8Node>(name, inputs, saved, std::move(backward), kind));
  } else {
    autograd::set_history(outputs,
                          make_node<FusedNode>(name, inputs, saved, std::move(backward), kind));
  }
  return outputs;
}

bool needs_plain_operations(const Tensors& operands) {
  const auto& first = operands.front();
  const auto is_unlike = [&](const at::Tensor& each) {
    return each.defined() && (each.dtype() != first.dtype() || each.device() != first.device() ||
                              each.layout() != at::kStrided || autograd::isFwGradDefined(each));
  };
  const bool needs = !first.is_floating_point() || !(first.is_cpu() || first.is_cuda()) ||
                     at::autocast::is_autocast_enabled(first.device().type()) ||
                     std::ranges::any_of(operands, is_unlike);
  if (needs)
    kernels::note_fallback(first.device(),
                           "a fast layer got mixed operands, or ran under autocast");
  return needs;
}

}  // namespace tandem::detail
