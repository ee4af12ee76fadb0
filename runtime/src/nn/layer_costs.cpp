// The costs of layers.cpp, rotary.cpp and loss.cpp, with either our kernels or libtorch's.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <functional>

#include "nn/chunk.h"
#include "nn/costs.h"
#include "nn/product_costs.h"
#include "nn/row_costs.h"

namespace tandem::detail::cost {
namespace {

// Rotates the first two, and copies a third.
void rotate_parts(const Symbols& parts) {
  auto& tape = *parts[0].tape;
  if (has_own_kernels(tape)) tape.add({.launches = 1});
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const double elements = parts[i].elements();
    if (has_own_kernels(tape)) {
      tape.add({.traffic = 2 * parts[i].bytes()});
    } else {
      tape.add(strided_kernel(elements) + (strided_kernel(elements / 2) * (i < 2 ? 2 : 0)));
    }
  }
}

// Whether query and key are normalised and rotated by one kernel, as qk_norm.cu's sizes allow.
bool is_one_kernel(const Symbol& joined, const HeadShape& heads) {
  constexpr double kMostOfAHead = 512;
  constexpr double kMostOfAProjection = 16 << 10;
  if (!joined.tape->is_cuda() || !has_own_kernels(*joined.tape)) return false;
  const double span = heads.query_gain.columns;
  if (span != real(heads.size)) return span * joined.width <= kMostOfAProjection;
  return std::has_single_bit(static_cast<std::uint64_t>(heads.size)) &&
         span * joined.width <= kMostOfAHead;
}

// `parts` are the shapes of query, key and value. Our norms copy rows that lie apart.
void qk_norm_forward(const Symbol& joined, const Symbols& parts, const HeadShape& heads) {
  if (is_one_kernel(joined, heads)) return;
  Symbols normed;
  for (const int i : {0, 1}) {
    const auto& gain = i == 0 ? heads.query_gain : heads.key_gain;
    const auto rows = parts[i].reshaped(gain.columns);
    const auto copy = has_own_kernels(*rows.tape) ? rows.like() : Symbol();
    if (copy.defined()) rows.tape->add(strided_kernel(copy.elements()));
    normed.push_back(norm_forward(rows, gain, heads.gain_offset));
  }
}

void qk_norm_backward(const Symbol& joined, const Symbols& parts, const HeadShape& heads) {
  auto& tape = *joined.tape;
  for (const int i : {0, 1}) {
    const auto& gain = i == 0 ? heads.query_gain : heads.key_gain;
    const auto rows = parts[i].reshaped(gain.columns);
    if (is_one_kernel(joined, heads)) {
      tape.add({.traffic = rows.bytes(), .launches = gain.needs_gradient() ? 1.0 : 0.0});
      continue;
    }
    const auto copies = has_own_kernels(tape) ? rows.with_columns(2 * rows.columns) : Symbol();
    tape.add(strided_kernel(rows.elements()) * (copies.defined() ? 3 : 1));
    norm_backward(rows, gain, heads.gain_offset, rows, false, false);
  }
}

/// What comes before a node's layers, and is computed again in backward in place of being saved.
struct PrologueCosts {
  /// Whether any of its inputs needs a gradient.
  bool needs_gradient;
  std::function<Symbol()> forward;
  std::function<Recomputed(const Symbol& dy, bool recomputes)> backward;
};

Symbol project_backward(const Symbol& dy, const ProductCosts& layers, const PrologueCosts& before) {
  auto in_fp8 = layers.begin_backward(dy, before.needs_gradient);
  const auto d_inner = layers.inner_gradient(dy, before.needs_gradient);
  Recomputed results;
  if (before.needs_gradient) {
    results = before.backward(layers.input_gradient(dy, in_fp8), layers.reads_input());
  } else if (layers.reads_input()) {
    results[1] = before.forward();
  }
  layers.parameter_gradients(dy, std::move(results[1]), in_fp8);
  return results[0];
}

// One node, for `layers` after a prologue that reads `x` alone.
Symbol project_node(const Symbol& x, const ProductCosts& layers, const PrologueCosts& before) {
  const auto inner = layers.make_inner(x);
  auto y = layers.forward(before.forward());
  x.tape->record(layers.with_parameters({x}), {&y},
                 [layers, before, inner](const Symbols& gradients) {
                   return Symbols{project_backward(gradients[0], layers, before)};
                 });
  return y;
}

Symbol gated_layer(GateKind kind, const Symbol& x, const Affine& layer) {
  return project_node(x, ProductCosts({layer}),
                      {x.needs_gradient(), [x] { return gate_forward(x); },
                       [kind, x](const Symbol& dy, bool recomputes) {
                         return gate_backward(kind, x, dy, recomputes);
                       }});
}

void chunk_cross_entropy(const Symbol& logits, bool is_capped, bool makes_gradient) {
  auto& tape = *logits.tape;
  if (has_own_kernels(tape))
    return tape.add(dense_kernel((makes_gradient ? 2 : 1) * logits.bytes()));
  // The log-probabilities are fp32, and so is the copy that they are made from.
  const double wide = logits.elements() * kFloat;
  const bool is_half = logits.width < kFloat;
  const bool keeps_capped = is_capped && (makes_gradient || !is_half);
  tape.borrow((1 + (is_half ? 1 : 0) + (keeps_capped ? 1 : 0)) * wide, true);
  if (is_capped) tape.add(dense_kernel(2 * wide) * (makes_gradient ? 9 : 4));
  if (is_half) tape.add(strided_kernel(logits.elements()));
  tape.add({.traffic = 3 * wide, .launches = 8});
  if (makes_gradient)
    tape.add(strided_kernel(logits.elements()) + Work{.traffic = 2 * wide, .launches = 6});
}

/// A product that makes up the logits: the head's, or that with its adapter's B.
struct LogitProduct {
  Symbol input;
  Affine layer;
};

using LogitProducts = std::vector<LogitProduct>;

LogitProducts logit_products(const Symbol& hidden, const Affine& head) {
  LogitProducts terms = {{hidden, {head.weight, head.bias}}};
  if (head.lora_a.defined())
    terms.push_back({FusedCosts::linear(hidden, {head.lora_a}), {head.lora_b}});
  return terms;
}

// Returns the gradients of the products' inputs, or else the losses.
Symbols run_chunks(const LogitProducts& terms, bool is_capped, bool makes_gradients) {
  const auto& hidden = terms[0].input;
  auto& tape = *hidden.tape;
  const auto losses = tape.tensor(hidden.rows, 1, kFloat);
  Symbols gradients;
  gradients.reserve(terms.size());
  for (const auto& term : terms)
    gradients.push_back(makes_gradients && term.input.needs_gradient() ? term.input.like()
                                                                       : Symbol());
  const auto run = [&](double times, double rows) {
    tape.repeat(times, [&] {
      const auto logits = tape.tensor(rows, terms[0].layer.weight.rows, hidden.width, true);
      for (const auto& term : terms) ProductCosts({term.layer}).multiply_rows(logits);
      chunk_cross_entropy(logits, is_capped, makes_gradients);
      if (!makes_gradients) return;
      for (const auto& term : terms) {
        const ProductCosts product({term.layer});
        if (term.input.needs_gradient()) product.multiply_rows(logits);
        product.parameter_gradients(logits);
      }
    });
  };
  const double chunk = std::min(hidden.rows, real(chunk_tokens(tape.is_cuda())));
  const double rest = std::fmod(hidden.rows, chunk);
  run(1, chunk);
  run(((hidden.rows - rest) / chunk) - 1, chunk);  // these add to the head's gradient
  run(rest > 0 ? 1 : 0, rest);
  return makes_gradients ? gradients : Symbols{losses};
}

Symbol with_chunks_in_backward(Symbol losses, const LogitProducts& terms, bool is_capped) {
  Symbols inputs;
  for (const auto& term : terms) inputs.push_back(term.input);
  for (const auto& term : terms) inputs.insert(inputs.end(), {term.layer.weight, term.layer.bias});
  losses.tape->record(inputs, {&losses}, [terms, is_capped](const Symbols& /*gradients*/) {
    return run_chunks(terms, is_capped, true);
  });
  return losses;
}

}  // namespace

Symbol FusedCosts::embedding(const Symbol& weight, const Symbol& ids, std::int64_t padding_idx) {
  auto& tape = *weight.tape;
  auto y = LibtorchCosts::embedding(weight.detached(), ids, padding_idx);
  tape.record({weight}, {&y}, [&tape, weight, padding_idx](const Symbols& gradients) {
    // In fp32, and once more without the padding's rows.
    const double wide = gradients[0].elements() * kFloat;
    tape.borrow(((weight.width < kFloat ? 1 : 0) + (padding_idx >= 0 ? 1 : 0)) * wide);
    if (!tape.write_gradient(weight)) tape.add(dense_kernel(weight.elements() * kFloat));
    tape.add({.traffic = 5 * wide, .launches = 16});  // it sorts the ids
    return Symbols();
  });
  return y;
}

Symbol FusedCosts::linear(const Symbol& x, const Affine& layer) {
  return joined_linear(x, {layer});
}

Symbol FusedCosts::joined_linear(const Symbol& x, const std::vector<Affine>& layers) {
  const ProductCosts products(layers);
  auto saved = products.reads_input() ? x : x.shape();
  saved.has_amax = false;  // in forward, none passes from one node to the next
  return project_node(
      x, products,
      {x.needs_gradient(), [saved] { return saved; },
       [saved](const Symbol& dy, bool /*recomputes*/) { return Recomputed{dy, saved}; }});
}

Symbol FusedCosts::rms_norm(const Symbol& x, const Symbol& gain, double gain_offset) {
  auto y = norm_forward(x, gain, gain_offset);
  x.tape->record({x, gain}, {&y}, [x, gain, gain_offset](const Symbols& gradients) {
    return Symbols{norm_backward(x, gain, gain_offset, gradients[0], false, false)[0]};
  });
  return y;
}

std::array<Symbol, 2> FusedCosts::add_norm_linear(const Symbol& x, const Symbol& branch,
                                                  const Symbol& gain, double gain_offset,
                                                  const std::vector<Affine>& layers) {
  auto& tape = *x.tape;
  auto stream = add_before_norm(x, branch);
  const ProductCosts products(layers);
  const auto inner = products.make_inner(x);
  auto y = products.forward(norm_forward(stream, gain, gain_offset));
  const bool needs_dx = x.needs_gradient() || branch.needs_gradient() || gain.needs_gradient();
  const auto backward = [stream, gain, gain_offset, products, inner,
                         needs_dx](const Symbols& gradients) {
    if (!gradients[1].defined()) return Symbols{gradients[0], gradients[0]};
    const auto dx = project_backward(
        gradients[1], products,
        {needs_dx, [&] { return norm_forward(stream, gain, gain_offset); },
         [&](const Symbol& dy, bool recomputes) {
           return norm_backward(stream, gain, gain_offset, dy, gradients[0].defined(), recomputes);
         }});
    return Symbols{dx, dx};
  };
  tape.record(products.with_parameters({x, branch, gain}), {&stream, &y}, backward);
  return {stream, y};
}

Symbol FusedCosts::swiglu(const Symbol& gate_and_up) {
  auto y = gate_forward(gate_and_up);
  y.tape->record({gate_and_up}, {&y}, [gate_and_up](const Symbols& gradients) {
    return Symbols{gate_backward(GateKind::kSilu, gate_and_up, gradients[0], false)[0]};
  });
  return y;
}

Symbol FusedCosts::swiglu_linear(const Symbol& gate_and_up, const Affine& layer) {
  return gated_layer(GateKind::kSilu, gate_and_up, layer);
}

Symbol FusedCosts::geglu_linear(const Symbol& gate_and_up, const Affine& layer) {
  return gated_layer(GateKind::kGelu, gate_and_up, layer);
}

Symbol FusedCosts::rotary(const Symbol& x) {
  auto y = x.like();
  rotate_parts({y});
  x.tape->record({x}, {&y}, [](const Symbols& gradients) {
    rotate_parts(gradients);
    return Symbols{gradients[0].like()};
  });
  return y;
}

std::array<Symbol, 3> FusedCosts::rotary_heads(const Symbol& joined, const HeadShape& heads) {
  const double keys = real(heads.key_heads) * real(heads.size);
  auto query = joined.with_columns(joined.columns - (2 * keys));
  auto key = joined.with_columns(keys);
  auto value = joined.with_columns(keys);
  const Symbols parts = {query.shape(), key.shape(), value.shape()};
  const bool normalises = heads.query_gain.defined();
  if (normalises) qk_norm_forward(joined, parts, heads);
  rotate_parts(parts);
  const auto backward = [parts, heads, normalises, saved = normalises ? joined : joined.shape()](
                            const Symbols& /*gradients*/) {
    Symbols results = {with_amax(saved.like())};
    rotate_parts(parts);
    if (normalises) qk_norm_backward(saved, parts, heads);
    return results;
  };
  joined.tape->record({joined, heads.query_gain, heads.key_gain}, {&query, &key, &value}, backward);
  return {query, key, value};
}

Symbol FusedCosts::linear_cross_entropy(const Symbol& hidden, const Affine& head, double soft_cap) {
  const auto terms = logit_products(hidden, head);
  return with_chunks_in_backward(run_chunks(terms, soft_cap > 0, false)[0], terms, soft_cap > 0);
}

Symbol FusedCosts::deferred_cross_entropy(const Symbol& hidden, const Affine& head,
                                          double soft_cap) {
  if (!hidden.tape->is_recording()) return linear_cross_entropy(hidden, head, soft_cap);
  return with_chunks_in_backward(hidden.tape->tensor(1, 1, kFloat), logit_products(hidden, head),
                                 soft_cap > 0);
}

Symbol FusedCosts::add(const Symbol& branch, const Symbol& stream) {
  auto y = branch;
  y.tape->add(dense_kernel(3 * y.bytes()));
  y.tape->record({branch, stream}, {&y},
                 [](const Symbols& gradients) { return Symbols{gradients[0], gradients[0]}; });
  return y;
}

}  // namespace tandem::detail::cost
