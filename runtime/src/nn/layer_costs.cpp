// The costs of layers.cpp, loss.cpp and products.cpp, with either our kernels or libtorch's.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <functional>

#include "nn/chunk.h"
#include "nn/costs.h"
#include "schedule/layout.h"

namespace tandem::detail::cost {
namespace {

// Ours take one pass over memory, and need no temporaries. The CPU has none for fp16.
bool has_own_kernels(const Tape& tape) {
  return !tape.job().libtorch_kernels && (tape.is_cuda() || !tape.job().fp16);
}

// The layers' matrices, with those that take one product joined into one.
Symbols joined_matrices(const std::vector<Affine>& layers) {
  Symbols matrices;
  bool may_join = false;
  for (const auto& [weight, bias] : layers) {
    if (may_join && !bias.defined()) {
      matrices.back().rows += weight.rows;
    } else {
      matrices.push_back(weight);
    }
    may_join = !bias.defined() && std::fmod(weight.elements(), real(kAlignment)) == 0;
  }
  return matrices;
}

void multiply_rows(const Symbol& x, const std::vector<Affine>& layers) {
  for (const auto& matrix : joined_matrices(layers))
    x.tape->add(product_kernel(2 * x.rows * matrix.elements()));
}

Symbol products_forward(const Symbol& x, const std::vector<Affine>& layers) {
  double columns = 0;
  for (const auto& layer : layers) columns += layer.weight.rows;
  multiply_rows(x, layers);
  return x.with_columns(columns);
}

Symbol input_gradient(const Symbol& dy, const std::vector<Affine>& layers) {
  multiply_rows(dy, layers);
  return dy.with_columns(layers[0].weight.columns);
}

// Straight into the engine's buffer. But the CPU multiplies half precision only into half
// precision, and widens that to add it.
void weight_gradients(const Symbol& dy, const std::vector<Affine>& layers) {
  auto& tape = *dy.tape;
  multiply_rows(dy, layers);
  for (const auto& matrix : joined_matrices(layers)) {
    const bool adds = tape.write_gradient(matrix);
    if (tape.is_half_on_cpu())
      tape.borrow(matrix.bytes() + (adds ? matrix.elements() * kFloat : 0));
  }
  for (const auto& [weight, bias] : layers) {
    if (bias.defined()) tape.add({.traffic = dy.rows * weight.rows * dy.width, .launches = 2});
  }
}

// Its input's gradient, and its result again if a product is to read that.
using Recomputed = std::array<Symbol, 2>;

Symbol norm_forward(const Symbol& x, const Symbol& gain) {
  if (!has_own_kernels(*x.tape)) return LibtorchCosts::rms_norm(x.detached(), gain.detached(), 0);
  x.tape->add(dense_kernel(2 * x.bytes()));
  return x.like();
}

Recomputed norm_backward(const Symbol& x, const Symbol& gain, const Symbol& dy, bool adds_stream,
                         bool recomputes) {
  auto& tape = *x.tape;
  if (has_own_kernels(tape)) {  // the result takes the place of `dy`
    const double tensors = 3 + (adds_stream ? 1 : 0) + (recomputes ? 1 : 0);
    tape.add({.traffic = tensors * x.bytes(), .launches = 2});
    return {x.like(), dy};
  }
  if (adds_stream) tape.add(dense_kernel(3 * x.bytes()));
  if (tape.is_cuda()) {  // the input's gradient, the gain's, and the copy of that
    tape.add({.traffic = 5 * x.bytes(), .launches = 3});
    return {x.like(), norm_forward(x, gain)};
  }
  // The CPU composes it in fp32: three terms stay to the end, and three more make the last of them.
  const auto terms = tape.tensor(3 * x.rows, x.columns, kFloat);
  tape.borrow(terms.bytes());
  tape.add({.traffic = 10 * terms.bytes(), .launches = 15});
  return {x.like(), recomputes ? norm_forward(x, gain) : Symbol()};
}

Symbol swiglu_forward(const Symbol& x) {
  auto y = x.with_columns(x.columns / 2);
  x.tape->add(has_own_kernels(*x.tape) ? dense_kernel(3 * y.bytes())
                                       : strided_kernel(y.elements()) * 2);
  return y;
}

Recomputed swiglu_backward(const Symbol& x, const Symbol& dy, bool recomputes) {
  if (has_own_kernels(*x.tape)) {  // the result takes the place of `dy`
    x.tape->add(dense_kernel((recomputes ? 6 : 5) * dy.bytes()));
    return {x.like(), dy};
  }
  x.tape->add(strided_kernel(dy.elements()) * (recomputes ? 5 : 4));
  return {x.like(), dy.like()};
}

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

// Backward through layers, and through what was not saved but is computed again before them.
Symbol project_backward(const Symbol& dy, const std::vector<Affine>& layers,
                        const std::function<Recomputed(const Symbol&)>& backward) {
  const auto results = backward(input_gradient(dy, layers));
  weight_gradients(dy, layers);
  return results[0];
}

Symbols with_weights(Symbols inputs, const std::vector<Affine>& layers) {
  for (const auto& [weight, bias] : layers) inputs.insert(inputs.end(), {weight, bias});
  return inputs;
}

void chunk_cross_entropy(const Symbol& logits, bool makes_gradient) {
  auto& tape = *logits.tape;
  if (has_own_kernels(tape))
    return tape.add(dense_kernel((makes_gradient ? 2 : 1) * logits.bytes()));
  // The log-probabilities are fp32, and so is the copy that they are made from.
  const double wide = logits.elements() * kFloat;
  const bool is_half = logits.width < kFloat;
  tape.borrow((is_half ? 2 : 1) * wide, true);
  if (is_half) tape.add(strided_kernel(logits.elements()));
  tape.add({.traffic = 3 * wide, .launches = 8});
  if (makes_gradient)
    tape.add(strided_kernel(logits.elements()) + Work{.traffic = 2 * wide, .launches = 6});
}

// Returns the gradient of `hidden`, or else the losses.
Symbol run_chunks(const Symbol& hidden, const Affine& head, bool makes_gradients) {
  auto& tape = *hidden.tape;
  const auto losses = tape.tensor(hidden.rows, 1, kFloat);
  const auto d_hidden = makes_gradients ? hidden.like() : Symbol();
  const auto run = [&](double times, double rows) {
    tape.repeat(times, [&] {
      const auto logits = tape.tensor(rows, head.weight.rows, hidden.width, true);
      multiply_rows(logits, {head});
      chunk_cross_entropy(logits, makes_gradients);
      if (!makes_gradients) return;
      multiply_rows(logits, {head});
      weight_gradients(logits, {head});
    });
  };
  const double chunk = std::min(hidden.rows, real(chunk_tokens(tape.is_cuda())));
  const double rest = std::fmod(hidden.rows, chunk);
  run(1, chunk);
  run(((hidden.rows - rest) / chunk) - 1, chunk);  // these add to the head's gradient
  run(rest > 0 ? 1 : 0, rest);
  return makes_gradients ? d_hidden : losses;
}

Symbol with_chunks_in_backward(Symbol losses, const Symbol& hidden, const Affine& head) {
  hidden.tape->record(with_weights({hidden}, {head}), {&losses},
                      [hidden, head](const Symbols& /*gradients*/) {
                        return Symbols{run_chunks(hidden, head, true)};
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
  auto y = products_forward(x, {layer});
  x.tape->record(with_weights({x}, {layer}), {&y}, [x, layer](const Symbols& gradients) {
    const auto dx = x.needs_gradient() ? input_gradient(gradients[0], {layer}) : Symbol();
    weight_gradients(gradients[0], {layer});
    return Symbols{dx};
  });
  return y;
}

Symbol FusedCosts::rms_norm(const Symbol& x, const Symbol& gain, double /*eps*/) {
  auto y = norm_forward(x, gain);
  x.tape->record({x, gain}, {&y}, [x, gain](const Symbols& gradients) {
    return Symbols{norm_backward(x, gain, gradients[0], false, false)[0]};
  });
  return y;
}

std::array<Symbol, 2> FusedCosts::add_norm_linear(const Symbol& x, const Symbol& branch,
                                                  const Symbol& gain, double /*eps*/,
                                                  const std::vector<Affine>& layers) {
  auto& tape = *x.tape;
  auto stream = branch.defined() ? x.like() : x.detached();
  if (branch.defined()) {
    const bool is_in_the_norm = tape.is_cuda() && has_own_kernels(tape);
    tape.add(is_in_the_norm ? Work{.traffic = 2 * x.bytes()} : dense_kernel(3 * x.bytes()));
  }
  auto y = products_forward(norm_forward(stream, gain), layers);
  const auto backward = [stream, gain, layers](const Symbols& gradients) {
    if (!gradients[1].defined()) return Symbols{gradients[0], gradients[0]};
    const auto dx = project_backward(gradients[1], layers, [&](const Symbol& dy) {
      return norm_backward(stream, gain, dy, gradients[0].defined(), true);
    });
    return Symbols{dx, dx};
  };
  tape.record(with_weights({x, branch, gain}, layers), {&stream, &y}, backward);
  return {stream, y};
}

Symbol FusedCosts::swiglu(const Symbol& gate_and_up) {
  auto y = swiglu_forward(gate_and_up);
  y.tape->record({gate_and_up}, {&y}, [gate_and_up](const Symbols& gradients) {
    return Symbols{swiglu_backward(gate_and_up, gradients[0], false)[0]};
  });
  return y;
}

Symbol FusedCosts::swiglu_linear(const Symbol& gate_and_up, const Affine& layer) {
  auto y = products_forward(swiglu_forward(gate_and_up), {layer});
  const auto backward = [gate_and_up, layer](const Symbols& gradients) {
    return Symbols{project_backward(gradients[0], {layer}, [&](const Symbol& dy) {
      return swiglu_backward(gate_and_up, dy, true);
    })};
  };
  y.tape->record(with_weights({gate_and_up}, {layer}), {&y}, backward);
  return y;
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

std::array<Symbol, 3> FusedCosts::rotary_heads(const Symbol& joined, const Symbol& cos,
                                               const Symbol& /*sin*/, std::int64_t key_heads) {
  const double keys = real(key_heads) * cos.columns;
  auto query = joined.with_columns(joined.columns - (2 * keys));
  auto key = joined.with_columns(keys);
  auto value = joined.with_columns(keys);
  const Symbols parts = {query.shape(), key.shape(), value.shape()};
  rotate_parts(parts);
  joined.tape->record({joined}, {&query, &key, &value},
                      [parts, all = joined.shape()](const Symbols& /*gradients*/) {
                        rotate_parts(parts);
                        return Symbols{all.like()};
                      });
  return {query, key, value};
}

Symbol FusedCosts::linear_cross_entropy(const Symbol& hidden, const Affine& head,
                                        const Symbol& /*targets*/) {
  return with_chunks_in_backward(run_chunks(hidden, head, false), hidden, head);
}

Symbol FusedCosts::deferred_cross_entropy(const Symbol& hidden, const Affine& head,
                                          const Symbol& targets) {
  if (!hidden.tape->is_recording()) return linear_cross_entropy(hidden, head, targets);
  return with_chunks_in_backward(hidden.tape->tensor(1, 1, kFloat), hidden, head);
}

Symbol FusedCosts::add(const Symbol& branch, const Symbol& stream) {
  auto y = branch;
  y.tape->add(dense_kernel(3 * y.bytes()));
  y.tape->record({branch, stream}, {&y},
                 [](const Symbols& gradients) { return Symbols{gradients[0], gradients[0]}; });
  return y;
}

}  // namespace tandem::detail::cost
