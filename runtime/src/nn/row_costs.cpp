#include "nn/row_costs.h"

#include "nn/costs.h"

namespace tandem::detail::cost {

// The CPU has none for fp16.
bool has_own_kernels(const Tape& tape) {
  return !tape.job().libtorch_kernels && (tape.is_cuda() || !tape.job().fp16);
}

Symbol with_amax(Symbol x) {
  x.has_amax = has_own_kernels(*x.tape);
  return x;
}

Symbol norm_forward(const Symbol& x, const Symbol& gain, double offset) {
  if (!has_own_kernels(*x.tape))
    return LibtorchCosts::rms_norm(x.detached(), gain.detached(), offset);
  x.tape->add(dense_kernel(2 * x.bytes()));
  return with_amax(x.like());
}

Symbol add_before_norm(const Symbol& x, const Symbol& branch) {
  if (!branch.defined()) return x.detached();
  auto& tape = *x.tape;
  const bool is_in_the_norm = tape.is_cuda() && has_own_kernels(tape);
  tape.add(is_in_the_norm ? Work{.traffic = 2 * x.bytes()} : dense_kernel(3 * x.bytes()));
  return x.like();
}

Recomputed norm_backward(const Symbol& x, const Symbol& gain, double offset, const Symbol& dy,
                         bool adds_stream, bool recomputes) {
  auto& tape = *x.tape;
  if (has_own_kernels(tape)) {  // the result takes the place of `dy`
    const double tensors = 3 + (adds_stream ? 1 : 0) + (recomputes ? 1 : 0);
    tape.add({.traffic = tensors * x.bytes(), .launches = gain.needs_gradient() ? 2.0 : 1.0});
    return {with_amax(x.like()), recomputes ? dy : Symbol()};
  }
  if (adds_stream) tape.add(dense_kernel(3 * x.bytes()));
  if (tape.is_cuda() && offset == 0) {  // the input's gradient, the gain's, and the copy of that
    tape.add({.traffic = 5 * x.bytes(), .launches = 3});
    return {x.like(), norm_forward(x, gain, offset)};
  }
  // It is composed in fp32: three terms stay to the end, and three more make the last of them.
  const auto terms = tape.tensor(3 * x.rows, x.columns, kFloat);
  tape.borrow(terms.bytes());
  tape.add({.traffic = 10 * terms.bytes(), .launches = 15});
  return {x.like(), recomputes ? norm_forward(x, gain, offset) : Symbol()};
}

Symbol gate_forward(const Symbol& x) {
  auto y = x.with_columns(x.columns / 2);
  x.tape->add(has_own_kernels(*x.tape) ? dense_kernel(3 * y.bytes())
                                       : strided_kernel(y.elements()) * 2);
  return with_amax(y);
}

Recomputed gate_backward(GateKind kind, const Symbol& x, const Symbol& dy, bool recomputes) {
  auto& tape = *x.tape;
  if (has_own_kernels(tape)) {  // the result takes the place of `dy`
    tape.add(dense_kernel((recomputes ? 6 : 5) * dy.bytes()));
    return {with_amax(x.like()), recomputes ? dy : Symbol()};
  }
  tape.add(strided_kernel(dy.elements()) * (recomputes ? 5 : 4));
  const auto dx = x.like();
  const auto gate = dy.like();
  if (kind == GateKind::kGelu) {  // the halves are made apart, and joined
    tape.borrow(3 * dy.bytes());
    tape.add(dense_kernel(2 * x.bytes()));
  }
  return {dx, recomputes ? gate : Symbol()};
}

}  // namespace tandem::detail::cost
