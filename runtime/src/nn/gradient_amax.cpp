#include "nn/gradient_amax.h"

#include <torch/csrc/autograd/function.h>

#include <utility>

#include "engine/gate.h"
#include "kernels/table.h"

namespace tandem::detail {
namespace {

namespace autograd = torch::autograd;

/// Enough for the way from one block into the one before: its gate, and a few residual sums.
constexpr int kMostNodesBetween = 3;

bool hands_gradients_on(const autograd::Node& node) {
  return dynamic_cast<const Gate*>(&node) != nullptr ||
         (node.num_outputs() == 2 && node.name() == "AddBackward0");
}

// Users' code can write to a gradient without giving it a new version, so the search stops at hooks
// and at all nodes that it does not know.
void find_receivers(autograd::Node& sender, const autograd::Edge& edge, int nodes_between,
                    std::vector<AmaxReceiver*>& found) {
  auto* node = edge.function.get();
  if (node == nullptr || !node->tensor_pre_hooks().empty() || !node->pre_hooks().empty()) return;
  if (auto* receiver = dynamic_cast<AmaxReceiver*>(node)) {
    // Autograd keeps only the gradient's own memory safe across streams.
    if (edge.input_nr + 1 == node->num_inputs() && node->stream() == sender.stream())
      found.push_back(receiver);
  } else if (nodes_between < kMostNodesBetween && node->post_hooks().empty() &&
             hands_gradients_on(*node)) {
    for (const auto& next : node->next_edges())
      find_receivers(sender, next, nodes_between + 1, found);
  }
}

}  // namespace

void AmaxReceiver::receive(const at::Tensor& gradient, at::Tensor amax) {
  const std::scoped_lock lock(mutex_);
  gradient_ = gradient.getIntrusivePtr();
  version_ = gradient._version();
  amax_ = std::move(amax);
}

at::Tensor AmaxReceiver::take(const at::Tensor& gradient) {
  const std::scoped_lock lock(mutex_);
  auto amax = std::exchange(amax_, {});
  const bool is_same = gradient_.lock() == gradient.getIntrusivePtr();
  return is_same && gradient._version() == version_ ? amax : at::Tensor();
}

AmaxSender::AmaxSender(const at::Tensor& like) {
  const auto node = autograd::get_current_node();
  if (!node || like.scalar_type() != at::kBFloat16 || !node->post_hooks().empty()) return;
  const auto& edges = node->next_edges();
  find_receivers(*node, edges.front(), 0, receivers_);
  if (edges.size() > 1) find_receivers(*node, edges.back(), 0, receivers_);
  if (!receivers_.empty()) amax_ = kernels::new_amax(like);
}

void AmaxSender::send(const at::Tensor& gradient) const {
  if (gradient.is_inference()) return;  // it has no version
  for (auto* receiver : receivers_) receiver->receive(gradient, amax_);
}

at::Tensor gradient_amax(const at::Tensor& gradient) {
  auto* receiver = dynamic_cast<AmaxReceiver*>(autograd::get_current_node().get());
  auto amax = receiver != nullptr ? receiver->take(gradient) : at::Tensor();
  if (amax.defined()) return amax;
  amax = kernels::new_amax(gradient);
  kernels::table_for(gradient).raise_amax(gradient, amax);
  return amax;
}

}  // namespace tandem::detail
