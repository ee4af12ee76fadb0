#include "engine/recomputation.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <algorithm>

#include "engine/make_node.h"
#include "engine/unit.h"

namespace tandem::detail {
namespace {

struct GivenGradients final : torch::autograd::Node {
  GivenGradients(torch::autograd::edge_list edges, Tensors given)
      : Node(std::move(edges)), gradients(std::move(given)) {}
  Tensors apply(Tensors&& /*ignored*/) override { return std::move(gradients); }

  Tensors gradients;
};

// Like torch::autograd::backward, but an undefined gradient stays undefined, as behind a gate.
void backward_from_all(Tensors roots, Tensors gradients, at::Device device) {
  namespace autograd = torch::autograd;
  autograd::edge_list edges;
  for (const auto& root : roots) edges.push_back(autograd::impl::gradient_edge(root));
  roots.clear();
  const auto start = at::empty({}, at::TensorOptions(device));
  autograd::set_history(start, make_node<GivenGradients>(std::move(edges), std::move(gradients)));
  autograd::backward({start}, {start.detach()});
}

}  // namespace

Recomputation::Recomputation(const torch::nn::Module& module, Tensors inputs, Rerun rerun,
                             at::Device device)
    : inputs_(std::move(inputs)), rerun_(std::move(rerun)), device_(device), random_(device) {
  for (const auto& input : inputs_)
    input_versions_.push_back(input.is_inference() ? 0 : input._version());
  // All are copied: BatchNorm, and writes through data(), change them without a new version.
  for (const auto& buffer : module.buffers()) {
    const auto is_this = [&](const Buffer& known) { return known.tensor.is_same(buffer); };
    if (std::ranges::any_of(buffers_, is_this)) continue;
    buffers_.push_back({buffer, buffer.detach().clone(), buffer._version()});
  }
  for (const auto& part : module.modules()) modes_.emplace_back(part, part->is_training());
  // cuDNN's recurrent layers reseed their own dropout when the state is set, as `backward` will do.
  random_.restore();
}

bool Recomputation::inputs_changed() const {
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    if (!inputs_[i].is_inference() && inputs_[i]._version() != input_versions_[i]) return true;
  }
  return false;
}

void Recomputation::swap_state() {
  for (auto& buffer : buffers_) {
    auto value = buffer.tensor.variable_data();
    const auto version = buffer.tensor._version();
    buffer.tensor.set_data(buffer.other_value);
    set_version(buffer.tensor, buffer.version);
    buffer.other_value = std::move(value);
    buffer.version = version;
  }
  std::vector<bool> present;
  present.reserve(modes_.size());
  for (const auto& [module, training] : modes_) present.push_back(module->is_training());
  for (std::size_t i = 0; i < modes_.size(); ++i) {  // parents first, since `train` recurses
    auto& [module, training] = modes_[i];
    if (module->is_training() != training) module->train(training);
    training = present[i];
  }
  RandomState random(device_);
  random_.restore();
  random_ = std::move(random);
}

Tensors Recomputation::backward(Unit& unit, const Tensors& gradients) {
  token_.reset();
  Tensors leaves;
  for (const auto& input : inputs_) {
    leaves.push_back(input.requires_grad() ? input.detach().requires_grad_() : input);
  }
  swap_state();
  const auto swap_back = c10::make_scope_exit([this] { swap_state(); });
  unit.binding().reset_accumulators();

  Tensors outputs;
  {
    const at::ThreadLocalStateGuard as_in_forward(settings_);
    outputs = rerun_(leaves);
    at::autocast::clear_cache();
  }
  Tensors roots;
  Tensors root_gradients;
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    if (!gradients[i].defined() && (!runs_whole_graph_ || i >= outputs.size())) continue;
    if (outputs.size() != gradients.size() ||
        (gradients[i].defined() && outputs[i].sizes() != gradients[i].sizes())) {
      throw Error(
          "it returned other tensors when it was recomputed. Its forward may depend only on "
          "its arguments, weights, registered buffers and the default random generators");
    }
    if (!outputs[i].requires_grad()) continue;  // frozen since
    roots.push_back(std::move(outputs[i]));
    root_gradients.push_back(gradients[i]);
  }
  outputs.clear();
  if (runs_whole_graph_) {
    backward_from_all(std::move(roots), std::move(root_gradients), device_);
  } else if (!roots.empty()) {
    torch::autograd::backward(roots, root_gradients);
  }

  for (auto& leaf : leaves) leaf = leaf.requires_grad() ? leaf.grad() : at::Tensor();
  return leaves;
}

}  // namespace tandem::detail
