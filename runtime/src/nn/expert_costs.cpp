// The costs of experts.cpp, expert_steps.cpp, grouped_products.cpp and auxiliary_loss.cpp.
#include "nn/expert_costs.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "nn/chunk.h"
#include "nn/costs.h"
#include "nn/product_costs.h"

namespace tandem::detail::cost {
namespace {

// Of a token's choice: its expert and its weight, or its row and that row's choice.
constexpr double kBytesPerChoice = 8;

// A mixed operation on the CPU widens half precision into a copy, and so its result.
double widening_copies(const Symbol& x, double count) {
  return x.tape->is_half_on_cpu() ? count * x.elements() * kFloat : 0;
}

// Only a GPU has kernels of ours for the choices themselves.
bool routes_in_own_kernels(const Tape& tape) { return tape.is_cuda() && has_own_kernels(tape); }

void route(const Symbol& logits) {
  auto& tape = *logits.tape;
  if (routes_in_own_kernels(tape)) return tape.add(dense_kernel(logits.bytes()));
  const double sorted = logits.elements() * ((logits.width < kFloat ? 8 : 4) + 8);
  tape.borrow(sorted);
  tape.add({.traffic = 3 * sorted, .launches = 8});
}

Symbol sort_choices(Tape& tape, double choices) {
  tape.add({.traffic = 2 * kBytesPerChoice * choices,
            .launches = routes_in_own_kernels(tape) ? 3.0 : 20.0});
  return tape.tensor(choices, kBytesPerChoice, 1);
}

Symbol dispatch(const Symbol& x, double rows) {
  auto y = x.tape->tensor(rows, x.columns, x.width);
  x.tape->add(has_own_kernels(*x.tape) ? dense_kernel(x.bytes() + y.bytes())
                                       : Work{.traffic = 2 * y.bytes(), .launches = 7});
  return y;
}

// libtorch's adds each of a token's choices in a pass of its own, in fp32.
Symbol combine(const Symbol& x, double tokens, double top_k) {
  auto& tape = *x.tape;
  auto y = tape.tensor(tokens, x.columns, x.width);
  if (has_own_kernels(tape)) {
    tape.add(dense_kernel(x.bytes() + y.bytes()));
  } else {
    tape.borrow((y.elements() * kFloat) + widening_copies(y, 1));
    tape.add((Work{.traffic = 2 * y.bytes(), .launches = 3} + (strided_kernel(y.elements()) * 2)) *
             top_k);
  }
  return y;
}

Symbol expert_gate(const Symbol& gate_and_up) {
  auto y = gate_forward(gate_and_up);
  if (has_own_kernels(*y.tape)) return y;
  y.tape->borrow(widening_copies(y, 2));
  y.tape->add(strided_kernel(y.elements()));
  return y;
}

Symbol expert_gate_backward(GateKind kind, const Symbol& gate_and_up, const Symbol& dy) {
  const auto [dx, y] = gate_backward(kind, gate_and_up, dy, true);
  auto& tape = *dx.tape;
  if (has_own_kernels(tape)) return dx;
  tape.borrow(
      std::max((dy.width < kFloat ? 2 : 1) * dy.elements() * kFloat, widening_copies(dx, 2)));
  tape.add((strided_kernel(dy.elements()) * 4) + strided_kernel(dx.elements()));
  return dx;
}

/// The products of a rank's experts with the rows that it has for them.
class GroupedCosts {
 public:
  GroupedCosts(const ExpertLayer& layer, const EvenRouting& routing)
      : routing_(routing), is_one_kernel_(has_grouped_kernel(layer.gate_up, routing)) {}

  bool is_one_kernel() const { return is_one_kernel_; }
  Symbol forward(const Symbol& x, const Symbol& weights) const {
    x.tape->add(expert_products(weights, routing_, is_one_kernel_));
    return x.with_columns(weights.rows / routing_.own_experts);
  }
  Symbol input_gradient(const Symbol& dy, const Symbol& weights) const {
    dy.tape->add(expert_products(weights, routing_, is_one_kernel_));
    return dy.with_columns(weights.columns);
  }
  // `_grouped_mm` cannot write fp32, so a kernel of ours stores its result.
  void weight_gradient(const Symbol& weights) const {
    auto& tape = *weights.tape;
    const bool adds = tape.write_gradient(weights);
    tape.add(expert_products(weights, routing_, is_one_kernel_));
    if (is_one_kernel_) {
      const double copies = has_own_kernels(tape) ? 1 : 2;
      tape.borrow(copies * weights.bytes());
      tape.add(dense_kernel(((2 * copies) - 1) * weights.bytes() +
                            ((adds ? 2 : 1) * weights.elements() * kFloat)));
    } else if (tape.is_half_on_cpu()) {
      tape.borrow((weights.bytes() + widening_copies(weights, adds ? 1 : 0)) /
                  routing_.own_experts);
    }
  }

 private:
  static bool has_grouped_kernel(const Symbol& weights, const EvenRouting& routing) {
    const auto& job = weights.tape->job();
    const double widest = std::max(weights.rows / routing.own_experts, weights.columns);
    return weights.tape->is_cuda() && job.has_grouped_mm && job.width == kBFloat16 && !job.fp16 &&
           routing.own_experts <= kMostGroupedMatrices &&
           std::max(weights.elements(), routing.own_choices * widest) <= kMostGroupedElements;
  }

  EvenRouting routing_;
  bool is_one_kernel_;
};

/// As `ExpertSteps`. It holds what that saves.
class ExpertStepCosts {
 public:
  ExpertStepCosts(const ExpertLayer& layer, const EvenRouting& routing)
      : layer_(layer), routing_(routing), products_(layer, routing) {}

  Symbol forward(Symbol tokens) {
    auto& tape = *tokens.tape;
    if (!routing_.is_shared) return local_forward(std::move(tokens));
    saved_.push_back(sort_choices(tape, routing_.choices));
    count_tokens(tape, routing_);
    auto rows = dispatch(std::exchange(tokens, {}), routing_.sent);
    rows = send_rows(rows, routing_.received);
    if (tape.is_recording() && layer_.gate_up.needs_gradient()) received_ = rows;
    send_choices(tape, kBytesPerChoice);
    saved_.push_back(tape.tensor(routing_.received, routing_.top_k, kFloat));
    rows = local_forward(std::exchange(rows, {}));
    rows = send_rows(rows, routing_.sent);
    return combine(rows, routing_.tokens, routing_.top_k);
  }

  /// Returns the rows whose `combine` is the tokens' gradient, if that is needed.
  Symbol backward(const Symbol& dy, bool needs_tokens,
                  const std::function<Symbol()>& make_tokens) const {
    if (!routing_.is_shared) return local_backward(dy, needs_tokens, make_tokens);
    auto rows = dispatch(dy, routing_.sent);
    rows = send_rows(rows, routing_.received);
    rows = local_backward(std::exchange(rows, {}), true, [&] { return received_; });
    rows = combine(rows, routing_.received, routing_.top_k);
    send_choices(*dy.tape, kFloat);
    return send_rows(rows, routing_.sent);
  }

 private:
  void send_choices(Tape& tape, double bytes) const {
    tape.add({.launches = 5});
    send_rows(tape.tensor(routing_.sent, routing_.top_k, bytes), routing_.received);
  }

  Symbol local_forward(Symbol tokens) {
    auto& tape = *tokens.tape;
    saved_.push_back(sort_choices(tape, routing_.received * routing_.top_k));
    auto rows = dispatch(std::exchange(tokens, {}), routing_.own_choices);
    if (!products_.is_one_kernel() && !routing_.is_shared)
      tape.add({.launches = 1, .host_waits = 1});
    gate_and_up_ = products_.forward(std::exchange(rows, {}), layer_.gate_up);
    rows = products_.forward(expert_gate(gate_and_up_), layer_.down);
    return combine(rows, routing_.received, routing_.top_k);
  }

  Symbol local_backward(Symbol dy, bool needs_tokens,
                        const std::function<Symbol()>& make_tokens) const {
    Symbol d_gate_and_up;
    {
      const auto d_rows = dispatch(std::exchange(dy, {}), routing_.own_choices);
      const auto activation = products_.input_gradient(d_rows, layer_.down);
      d_gate_and_up = expert_gate_backward(layer_.gate, gate_and_up_, activation);
      if (layer_.down.needs_gradient()) products_.weight_gradient(layer_.down);
    }
    if (layer_.gate_up.needs_gradient()) {
      const auto rows = dispatch(make_tokens(), routing_.own_choices);
      products_.weight_gradient(layer_.gate_up);
    }
    return needs_tokens ? products_.input_gradient(d_gate_and_up, layer_.gate_up) : Symbol();
  }

  ExpertLayer layer_;
  EvenRouting routing_;
  GroupedCosts products_;
  Symbol received_;
  Symbol gate_and_up_;
  /// Of the choices.
  Symbols saved_;
};

}  // namespace

EvenRouting::EvenRouting(const Symbol& x, const ExpertLayer& layer)
    : is_shared(x.tape->job().expert_size > 1),
      top_k(real(layer.top_k)),
      tokens(x.rows),
      choices(tokens * top_k),
      own_experts(layer.router.rows / x.tape->job().expert_size) {
  double none_is_own = 1;
  for (std::int64_t chosen = 0; chosen < layer.top_k && none_is_own > 0; ++chosen)
    none_is_own *= 1 - (own_experts / (layer.router.rows - real(chosen)));
  const auto& job = x.tape->job();
  sent = std::round(tokens * job.expert_size * (1 - none_is_own));
  received = std::min(sent * job.expert_load, tokens * job.expert_size);
  own_choices = std::min(choices * job.expert_load, received * std::min(top_k, own_experts));
}

Symbol send_rows(const Symbol& x, double rows) {
  x.tape->add({.to_experts = {1, x.bytes()}});
  return x.tape->tensor(rows, x.columns, x.width);
}

// The rate is that of 512 rows for each expert. With fewer, reading the weights takes over.
Work expert_products(const Symbol& weights, const EvenRouting& routing, bool is_one_kernel) {
  constexpr double kRowsMeasured = 512;
  const double rows = routing.own_choices / routing.own_experts;
  return {.traffic = weights.bytes() * std::max(1 - (rows / kRowsMeasured), 0.0),
          .launches = 2 * (is_one_kernel ? 1 : std::min(routing.own_experts, routing.own_choices)),
          .grouped_flops = 2 * rows * weights.elements()};
}

void count_tokens(Tape& tape, const EvenRouting& routing) {
  sort_choices(tape, routing.choices);
  tape.add({.launches = 6, .to_experts = {.calls = 1}, .host_waits = 1});
}

ExpertSymbols add_norm_experts(const Symbol& x, const Symbol& branch, const Symbol& gain,
                               double gain_offset, const ExpertLayer& layer) {
  auto& tape = *x.tape;
  const EvenRouting routing(x, layer);
  const ProductCosts router({{layer.router}});
  auto stream = add_before_norm(x, branch);
  const auto normed = [stream, gain, gain_offset] {
    return gain.defined() ? norm_forward(stream, gain, gain_offset) : stream;
  };
  auto tokens = normed();
  const auto logits = router.forward(tokens);
  route(logits);
  const auto routes = tape.tensor(routing.choices, kBytesPerChoice, 1);
  ExpertStepCosts steps(layer, routing);
  auto y = steps.forward(std::move(tokens));

  const bool needs_dx = x.needs_gradient() || branch.needs_gradient() || gain.needs_gradient();
  const auto backward = [=, saved = routes](const Symbols& gradients) {
    Symbol again;
    const auto make_tokens = [&] { return again.defined() ? again : (again = normed()); };
    auto of_rows = steps.backward(gradients[0], needs_dx, make_tokens);
    route(logits);
    const auto d_logits = logits.like();
    auto in_fp8 = router.begin_backward(d_logits, needs_dx);
    auto dx = needs_dx ? router.input_gradient(d_logits, in_fp8) : Symbol();
    if (needs_dx) dx = combine(std::exchange(of_rows, {}), routing.tokens, routing.top_k);
    if (router.reads_input()) make_tokens();
    router.parameter_gradients(d_logits, std::move(again), in_fp8);
    if (needs_dx && gain.defined())
      dx = norm_backward(stream, gain, gain_offset, dx, gradients[1].defined(), false)[0];
    return Symbols{dx, dx};
  };
  tape.record({x, branch, gain, layer.router, layer.gate_up, layer.down}, {&y, &stream}, backward);
  return {y, logits, stream};
}

Symbol count_routing(const Symbol& x, const Symbol& router_logits, bool has_loss) {
  auto& tape = *x.tape;
  if (!tape.is_recording()) return x;
  const double wide = router_logits.elements() * kFloat;
  route(router_logits);
  tape.borrow(2 * wide);
  tape.add({.traffic = 6 * wide, .launches = 9});
  if (!has_loss) return x;
  auto y = x;
  tape.record({x}, {&y}, [&tape, wide, router_logits](const Symbols& gradients) {
    tape.borrow(3 * wide);
    tape.add({.traffic = (7 * wide) + (2 * router_logits.bytes()), .launches = 5});
    return gradients;
  });
  return y;
}

}  // namespace tandem::detail::cost
