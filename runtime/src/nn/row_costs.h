#pragma once

#include <array>
#include <cstdint>

#include "cost/tape.h"

// The costs of the norms and gates inside fused layers, with either our kernels or libtorch's.
namespace tandem::detail::cost {

/// Ours take one pass over memory, and need no temporaries.
bool has_own_kernels(const Tape& tape);
/// For a result whose kernel would find its amax on the way. With libtorch's, that takes a pass.
Symbol with_amax(Symbol x);

/// An input's gradient, and the result again if a product is to read that.
using Recomputed = std::array<Symbol, 2>;

Symbol norm_forward(const Symbol& x, const Symbol& gain, double offset);
/// The stream `x + branch`, as the norm that follows makes it; `x` itself without a branch.
Symbol add_before_norm(const Symbol& x, const Symbol& branch);
Recomputed norm_backward(const Symbol& x, const Symbol& gain, double offset, const Symbol& dy,
                         bool adds_stream, bool recomputes);

enum class GateKind : std::uint8_t { kSilu, kGelu };

Symbol gate_forward(const Symbol& x);
Recomputed gate_backward(GateKind kind, const Symbol& x, const Symbol& dy, bool recomputes);

}  // namespace tandem::detail::cost
