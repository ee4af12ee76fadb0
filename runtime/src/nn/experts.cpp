// The experts, with their router and the norm before them, as one node of autograd.
#include "tandem/experts.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "kernels/table.h"
#include "nn/expert_checks.h"
#include "nn/expert_steps.h"
#include "nn/node.h"
#include "nn/norm.h"
#include "nn/products.h"

namespace tandem::detail {
namespace {

class ExpertNode {
 public:
  /// The places among the inputs. The router has all of a layer's, and as in the other nodes with a
  /// norm, the branch is last.
  enum Input : std::uint8_t {
    kX,
    kGain,
    kGateUp,
    kDown,
    kRouter,
    kBranch = kRouter + int{kLayerTensors},
  };
  enum Output : std::uint8_t { kOutput, kLogits, kStream };
  enum Saved : std::uint8_t {
    kSavedStream = ExpertSteps::kSavedTensors,
    kSavedGain,
    kSavedRouter,
    kSavedA,
    kSavedB,
    kSavedInner,
    kSavedLogits,
    kSavedExperts,
    kSavedWeights,
    kSavedTensors,
  };

  ExpertNode(const nn::ExpertOptions& options, double eps, double gain_offset, double lora_scale)
      : options_(options),
        eps_(eps),
        gain_offset_(gain_offset),
        lora_scale_(lora_scale),
        steps_(options.gelu) {}

  Tensors forward(const Tensors& inputs, const std::optional<ProcessGroup>& group, bool records,
                  Tensors& saved);
  Tensors backward(const Tensors& saved, const Tensors& gradients,
                   const std::vector<bool>& needed) const;

 private:
  kernels::NormOperands norm_of(const at::Tensor& x, const Tensors& saved) const {
    return {x, saved[kSavedGain], eps_, gain_offset_};
  }
  Products router_of(const Tensors& saved) const {
    return Products({{saved[kSavedRouter], {}, saved[kSavedA], saved[kSavedB], lora_scale_}});
  }

  nn::ExpertOptions options_;
  double eps_;
  double gain_offset_;
  double lora_scale_;
  ExpertSteps steps_;
};

Tensors ExpertNode::forward(const Tensors& inputs, const std::optional<ProcessGroup>& group,
                            bool records, Tensors& saved) {
  const auto& x = inputs[kX];
  const auto& branch = inputs[kBranch];
  const bool has_norm = inputs[kGain].defined();
  saved[ExpertSteps::kGateUp] = inputs[kGateUp];
  saved[ExpertSteps::kDown] = inputs[kDown];
  saved[kSavedGain] = inputs[kGain];
  saved[kSavedRouter] = inputs[kRouter];
  saved[kSavedA] = inputs[kRouter + int{kLayerA}];
  saved[kSavedB] = inputs[kRouter + int{kLayerB}];

  const auto table = kernels::expert_table_for(x);
  const auto sum = branch.defined() ? x.new_empty(x.sizes()) : at::Tensor();
  auto tokens = has_norm ? table.norm(norm_of(x, saved), branch, sum, {}) : x.contiguous();
  const auto router = router_of(saved);
  saved[kSavedStream] = branch.defined() ? sum : x;
  saved[kSavedInner] = router.adapters().make_inner(x);
  saved[kSavedLogits] = router.forward(tokens, saved[kSavedInner]);
  const auto routes =
      table.route(as_rows(saved[kSavedLogits]), options_.top_k, options_.normalizes);
  saved[kSavedExperts] = routes.experts;
  saved[kSavedWeights] = routes.weights;
  tokens = as_rows(tokens).contiguous();
  const auto y = steps_.forward(std::move(tokens), routes, group, records, saved);

  // What is saved shares its version with the outputs, so that backward refuses an edit of those.
  Tensors outputs = {at::_unsafe_view(y, x.sizes()), saved[kSavedLogits].detach()};
  if (has_norm) outputs.push_back(saved[kSavedStream].detach());
  return outputs;
}

Tensors ExpertNode::backward(const Tensors& saved, const Tensors& gradients,
                             const std::vector<bool>& needed) const {
  const auto& stream = saved[kSavedStream];
  const bool has_norm = saved[kSavedGain].defined();
  const auto table = kernels::expert_table_for(stream);
  const auto in_rows = [](const at::Tensor& x) {
    return x.defined() ? as_rows(x).contiguous() : x;
  };
  at::Tensor tokens;
  const auto make_tokens = [&] {
    if (!tokens.defined())
      tokens = in_rows(has_norm ? table.norm(norm_of(stream, saved), {}, {}, {}) : stream);
    return tokens;
  };
  const bool needs_tokens = needed[kX] || needed[kGain] || needed[kBranch];
  Tensors all(needed.size());

  auto dy = gradients[kOutput];
  auto d_logits = in_rows(gradients[kLogits]);
  ExpertSteps::Gradients of_experts;
  if (steps_.needs_backward(dy.defined())) {
    if (!dy.defined()) dy = stream.new_zeros(stream.sizes());
    of_experts = steps_.backward(saved, in_rows(std::exchange(dy, {})),
                                 {needs_tokens, needed[kGateUp], needed[kDown]}, make_tokens);
    all[kGateUp] = of_experts.of_gate_up;
    all[kDown] = of_experts.of_down;
    d_logits = table.route_backward(as_rows(saved[kSavedLogits]),
                                    {saved[kSavedExperts], saved[kSavedWeights]},
                                    options_.normalizes, of_experts.of_weights, d_logits);
  }

  auto dx = has_norm ? gradients[kStream] : at::Tensor();
  if (d_logits.defined()) {
    auto router = router_of(saved);
    router.begin_backward(d_logits, needs_tokens, needed, kRouter);
    const auto d_inner =
        router.adapters().empty() ? at::Tensor() : router.adapters().inner_gradient(d_logits);
    auto d_tokens = needs_tokens ? router.input_gradient(d_logits, d_inner) : at::Tensor();
    if (needs_tokens && of_experts.of_rows.defined())
      d_tokens = table.combine(std::exchange(of_experts.of_rows, {}), of_experts.rows, d_tokens);
    if (needed[kRouter] || needed[kRouter + int{kLayerA}]) make_tokens();
    std::ranges::move(router.gradients(std::move(tokens), saved[kSavedInner], d_logits, d_inner),
                      all.begin() + kRouter);
    if (needs_tokens && has_norm) {
      const auto of_norm = norm_gradients(norm_of(stream, saved), d_tokens.view(stream.sizes()), dx,
                                          needed[kGain], false);
      dx = of_norm.dx;
      all[kGain] = of_norm.d_gain;
    } else if (needs_tokens) {
      dx = d_tokens.view(stream.sizes());
    }
  }
  if (needed[kX]) all[kX] = dx;
  if (needed[kBranch]) all[kBranch] = dx;
  return all;
}

/// There is a norm if `norm.gain` is defined.
nn::ExpertResult run_experts(const char* call, const kernels::NormOperands& norm,
                             const at::Tensor& branch, const nn::ExpertWeights& weights,
                             const nn::ExpertOptions& options, const CheckedExperts& checked) {
  const auto& [router, group] = checked;
  const Tensors inputs = {norm.x,      norm.gain,     weights.gate_up, weights.down, router.weight,
                          router.bias, router.lora_a, router.lora_b,   branch};
  if (needs_plain_operations(inputs)) {
    if (!norm.gain.defined()) return nn::plain_experts(norm.x, weights, options);
    const auto stream = branch.defined() ? norm.x + branch : norm.x;
    auto result = nn::plain_experts(nn::rms_norm(stream, norm.gain, norm.eps, norm.gain_offset),
                                    weights, options);
    result.stream = stream;
    return result;
  }
  const auto node =
      std::make_shared<ExpertNode>(options, norm.eps, norm.gain_offset, router.lora_scale);
  const bool records = torch::autograd::compute_requires_grad(inputs);
  Tensors saved(ExpertNode::kSavedTensors);
  const auto outputs = as_one_node(
      call, inputs, saved, [&] { return node->forward(inputs, checked.group, records, saved); },
      [node](const Tensors& unpacked, const Tensors& gradients, const std::vector<bool>& needed) {
        return node->backward(unpacked, gradients, needed);
      },
      group ? NodeKind::kCollective : NodeKind::kUsual);
  // The logits do not depend on the experts' own weights.
  auto of_logits = inputs;
  of_logits[ExpertNode::kGateUp] = of_logits[ExpertNode::kDown] = at::Tensor();
  const auto& logits = outputs[ExpertNode::kLogits];
  return {outputs[ExpertNode::kOutput],
          torch::autograd::compute_requires_grad(of_logits) ? logits : logits.detach(),
          norm.gain.defined() ? outputs[ExpertNode::kStream] : at::Tensor()};
}

}  // namespace
}  // namespace tandem::detail

namespace tandem::nn {

ExpertResult experts(const at::Tensor& x, const ExpertWeights& weights,
                     const ExpertOptions& options) {
  return detail::run_experts("experts", {x, {}, 0}, {}, weights, options,
                             detail::check_experts("experts", x, weights, options));
}

ExpertResult add_norm_experts(const at::Tensor& x, const at::Tensor& branch, const at::Tensor& gain,
                              double eps, const ExpertWeights& weights,
                              const ExpertOptions& options, double gain_offset) {
  const char* call = "add_norm_experts";
  const auto checked = detail::check_experts(call, x, weights, options);
  detail::check_gain(call, gain, x.size(-1));
  detail::check_branch(call, x, branch);
  return detail::run_experts(call, {x, gain, eps, gain_offset}, branch, weights, options, checked);
}

}  // namespace tandem::nn
