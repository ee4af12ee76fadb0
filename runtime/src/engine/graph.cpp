#include "engine/graph.h"

#include <ATen/autocast_mode.h>
#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <functional>
#include <set>
#include <span>
#include <unordered_set>

#include "engine/gate.h"
#include "engine/hooks.h"
#include "engine/pass_driver.h"
#include "engine/slice.h"

namespace tandem::detail {
namespace {

using torch::autograd::Edge;
using torch::autograd::Node;

// Visits each node below `roots` once, following only the edges that `follow` accepts.
void walk_graph(const std::vector<Edge>& roots, const std::function<bool(const Edge&)>& follow,
                const std::function<void(Node&)>& visit) {
  std::unordered_set<const Node*> seen;
  std::vector<Node*> open;
  const auto reach = [&](const std::vector<Edge>& edges) {
    for (const auto& edge : edges) {
      Node* node = edge.function.get();
      if (node != nullptr && follow(edge) && seen.insert(node).second) open.push_back(node);
    }
  };
  for (reach(roots); !open.empty();) {
    Node* node = open.back();
    open.pop_back();
    visit(*node);
    reach(node->next_edges());
  }
}

std::unordered_set<Edge> edges_of(const Tensors& inputs) {
  std::unordered_set<Edge> edges;
  for (const auto& input : inputs) {
    if (input.requires_grad()) edges.insert(torch::autograd::impl::gradient_edge(input));
  }
  return edges;
}

std::vector<Edge> edges_of(const std::vector<at::Tensor*>& outputs) {
  std::vector<Edge> edges;
  for (const auto* output : outputs) {
    if (output->requires_grad()) edges.push_back(torch::autograd::impl::gradient_edge(*output));
  }
  return edges;
}

void check_entered_by_gates(const std::vector<CallSpan>& spans,
                            const std::vector<std::uint64_t>& nodes) {
  const auto oldest = std::ranges::upper_bound(spans, nodes.front(), {}, &CallSpan::end);
  for (const auto& span : std::span(oldest, spans.end())) {
    const auto first = std::ranges::lower_bound(nodes, span.begin);
    if (first == nodes.end() || *first >= span.end) continue;
    if (span.gated && std::ranges::binary_search(nodes, span.end - 1)) continue;
    throw Error("[backward] the loss uses a tensor from inside unit '", span.unit->name(),
                "', but none that this call returned. Return that tensor from forward, alone or in "
                "a tuple, container or optional");
  }
}

}  // namespace

std::vector<PlannedGate> plan_backward(const at::Tensor& loss, const PassDriver& driver) {
  std::vector<Gate*> gates;
  std::vector<std::uint64_t> nodes;
  walk_graph(
      {torch::autograd::impl::gradient_edge(loss)}, [](const Edge&) { return true; },
      [&](Node& node) {
        nodes.push_back(node.sequence_nr());
        if (auto* gate = dynamic_cast<Gate*>(&node)) gates.push_back(gate);
        const auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(&node);
        if (leaf != nullptr && is_slice(leaf->variable)) throw_loss_on_slices();
      });
  std::ranges::sort(nodes);
  std::ranges::sort(gates, std::greater<>(), [](const Gate* gate) { return gate->sequence_nr(); });

  std::vector<PlannedGate> planned;
  std::set<const PassDriver*> drivers = {&driver};
  for (const auto* gate : gates) {
    gate->check_usable();
    planned.push_back({&gate->unit(), &gate->driver()});
    drivers.insert(&gate->driver());
  }
  for (const auto* each : drivers) check_entered_by_gates(each->call_spans(), nodes);
  return planned;
}

void backward_on_this_thread(const at::Tensor& loss, const at::Tensor& gradient) {
  auto& state = c10::AutogradState::get_tls_state();
  const bool threaded = state.get_multithreading_enabled();
  const auto restore = c10::make_scope_exit([&] { state.set_multithreading_enabled(threaded); });
  state.set_multithreading_enabled(false);
  loss.backward(gradient);
  at::autocast::clear_cache();
}

Tensors reached_inputs(const Tensors& inputs, const std::vector<at::Tensor*>& outputs,
                       std::uint64_t first_node) {
  const auto known = edges_of(inputs);
  auto unreached = known;
  const auto follow = [&](const Edge& edge) {
    unreached.erase(edge);
    return !known.contains(edge) && edge.function->sequence_nr() >= first_node;
  };
  walk_graph(edges_of(outputs), follow, [](Node&) {});
  Tensors reached = inputs;
  for (auto& input : reached) {
    if (input.requires_grad() && unreached.contains(torch::autograd::impl::gradient_edge(input)))
      input.reset();
  }
  return reached;
}

bool has_hidden_inputs(const Unit& unit, const Tensors& inputs,
                       const std::vector<at::Tensor*>& outputs, std::uint64_t first_node) {
  const auto known = edges_of(inputs);
  bool found = false;
  walk_graph(
      edges_of(outputs), [&](const Edge& edge) { return !found && !known.contains(edge); },
      [&](Node& node) {
        const auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(&node);
        found = found || (leaf != nullptr ? owner_of(leaf->variable).get() != &unit
                                          : node.sequence_nr() < first_node);
      });
  return found;
}

}  // namespace tandem::detail
