// The costs of plain_experts.cpp. One symbol stands for the parts of all experts.
#include "nn/costs.h"
#include "nn/expert_costs.h"

namespace tandem::detail::cost {
namespace {

Symbol written_rows(const Symbol& like, double rows) {
  auto y = like.tape->tensor(rows, like.columns, like.width);
  like.tape->add(dense_kernel(2 * y.bytes()));
  return y;
}

// These two pass through a row for each choice, both ways.
Symbol plain_dispatch(const Symbol& x, double top_k, double rows) {
  auto y = written_rows(top_k > 1 ? written_rows(x, x.rows * top_k) : x, rows);
  auto all = x.shape();
  x.tape->record({x}, {&all}, [tokens = x.rows](const Symbols& gradients) {
    return Symbols{written_rows(gradients[0], tokens)};
  });
  x.tape->record({all}, {&y}, [choices = x.rows * top_k](const Symbols& gradients) {
    return Symbols{written_rows(gradients[0], choices)};
  });
  return y;
}

// `index_copy_` saves its source.
Symbol plain_combine(const Symbol& x, double top_k, double tokens) {
  auto y = written_rows(written_rows(x, tokens * top_k), tokens);
  auto all = x.shape();
  x.tape->record({x}, {&all},
                 [x](const Symbols& /*gradients*/) { return Symbols{written_rows(x, x.rows)}; });
  x.tape->record({all}, {&y}, [top_k](const Symbols& gradients) {
    const auto& dy = gradients[0];
    return Symbols{top_k > 1 ? written_rows(dy, dy.rows * top_k) : dy};
  });
  return y;
}

Symbol plain_send(const Symbol& x, double rows) {
  auto y = send_rows(x, rows);
  x.tape->record({x}, {&y}, [own = x.rows](const Symbols& gradients) {
    return Symbols{send_rows(gradients[0], own)};
  });
  return y;
}

// The parts of a stack or of rows, whose gradients are joined again in backward.
Symbol in_parts(const Symbol& x) {
  auto parts = x.detached();
  parts.parameter = -1;
  x.tape->record({x}, {&parts}, [whole = x.shape()](const Symbols& /*gradients*/) {
    return Symbols{written_rows(whole, whole.rows)};
  });
  return parts;
}

// In backward, each expert lets go of what it has saved before the next one starts.
Symbol plain_feed_forwards(const Symbol& x, const Symbol& scales, const Symbol& gate_up,
                           const Symbol& down, const EvenRouting& routing) {
  auto& tape = *x.tape;
  const double experts = routing.own_experts;
  const double elements = x.rows * down.columns;
  const auto products = [routing](const Symbol& weights) {
    return expert_products(weights, routing, false);
  };
  const Work gates =
      (strided_kernel(elements / experts) * (3 * experts)) + Work{.launches = experts};
  // Gate and up, the activation, its product with up, and that with the scales.
  const double inner = (down.needs_gradient() ? 5 : 4) * down.columns;
  const bool saves = tape.is_recording() && (x.needs_gradient() || scales.needs_gradient() ||
                                             gate_up.needs_gradient() || down.needs_gradient());
  const Symbols saved = {tape.tensor(saves ? x.rows : 0, inner, x.width),
                         gate_up.needs_gradient() ? x : x.shape()};
  auto y = x.like();
  tape.borrow(saves ? 0 : 5 * elements * x.width / experts);
  tape.add(products(gate_up) + gates + products(down));

  auto freed = x.shape();
  tape.record({x, scales, gate_up, down}, {&freed},
              [=, input = x.shape()](const Symbols& /*gradients*/) {
                Symbols results(4);
                if (input.needs_gradient()) results[0] = input.like();
                results[1] = scales.like();
                if (gate_up.needs_gradient()) results[2] = gate_up.like();
                if (down.needs_gradient()) results[3] = down.like();
                return results;
              });
  tape.record({freed}, {&y}, [=, &tape](const Symbols& gradients) {
    tape.borrow(((4 * elements * saved[0].width) + down.bytes()) / experts);
    tape.add((products(gate_up) *
              ((saved[1].needs_gradient() ? 1 : 0) + (gate_up.needs_gradient() ? 1 : 0))) +
             (gates * 2) + (products(down) * (down.needs_gradient() ? 2 : 1)));
    return gradients;
  });
  return y;
}

Symbol plain_own_experts(const Symbol& tokens, const Symbol& scales, const ExpertLayer& layer,
                         const EvenRouting& routing) {
  tokens.tape->add({.launches = 25, .host_waits = 1});
  const auto gate_up = in_parts(layer.gate_up);
  const auto down = in_parts(layer.down);
  const auto parts =
      plain_feed_forwards(in_parts(plain_dispatch(tokens, routing.top_k, routing.own_choices)),
                          scales, gate_up, down, routing);
  auto joined = written_rows(parts, parts.rows);
  tokens.tape->record({parts}, {&joined}, [](const Symbols& gradients) { return gradients; });
  return plain_combine(joined, routing.top_k, tokens.rows);
}

// Autograd saves the logits or their softmax in fp32, their order, and some numbers for each
// choice.
Symbol plain_route(const Symbol& logits, const EvenRouting& routing) {
  constexpr double kSavedPerChoice = 20;
  auto& tape = *logits.tape;
  const Symbols saved = {logits.with_width(kFloat + sizeof(std::int64_t)),
                         tape.tensor(routing.choices, kSavedPerChoice, 1)};
  const Work work{.traffic = 3 * saved[0].bytes(), .launches = 8};
  tape.add(work);
  auto scales = tape.tensor(routing.choices, 1, kFloat);
  tape.record({logits}, {&scales},
              [saved, work, like = logits.shape()](const Symbols& /*gradients*/) {
                saved[0].tape->add(work);
                return Symbols{like.like()};
              });
  return scales;
}

}  // namespace

ExpertSymbols plain_experts(const Symbol& x, const ExpertLayer& layer) {
  const EvenRouting routing(x, layer);
  const auto logits = LibtorchCosts::linear(x, {layer.router});
  const auto scales = plain_route(logits, routing);
  if (!routing.is_shared) return {plain_own_experts(x, scales, layer, routing), logits};
  count_tokens(*x.tape, routing);
  const auto received =
      plain_send(plain_dispatch(x, routing.top_k, routing.sent), routing.received);
  const auto results =
      plain_own_experts(received, plain_send(scales, routing.own_choices), layer, routing);
  return {plain_combine(plain_send(results, routing.sent), routing.top_k, routing.tokens), logits};
}

}  // namespace tandem::detail::cost
